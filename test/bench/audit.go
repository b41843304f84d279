package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"
	"time"
)

// auditPolicy has the API server itself record each request of an agent or the controller.
const auditPolicy = `{"apiVersion": "audit.k8s.io/v1", "kind": "Policy",
	"rules": [{"level": "Metadata", "users": ["` + agentUser + `", "` + controllerUser + `"]}, {"level": "None"}]}`

// The stages at which a request is recorded.
const (
	received    = "RequestReceived"
	watchOpened = "ResponseStarted"
)

// An auditEntry is one stage of one request.
type auditEntry struct {
	Stage          string
	Verb           string
	StageTimestamp time.Time
	User           struct{ Extra map[string][]string }
	ObjectRef      struct{ Resource, Name string }
	ResponseStatus struct{ Code int }
}

// An auditTrail is what the agents have asked of the API server since it was made.
type auditTrail struct {
	path    string
	offset  int64
	entries []auditEntry
}

// followAudit returns nil if there is no API server.
func (c *cluster) followAudit() (*auditTrail, error) {
	if c == nil {
		return nil, nil
	}
	log, err := os.Stat(c.path("audit.log"))
	if err != nil {
		return nil, err
	}
	return &auditTrail{path: c.path("audit.log"), offset: log.Size()}, nil
}

// update reads the whole lines that have been added.
func (t *auditTrail) update() error {
	log, err := os.Open(t.path)
	if err != nil {
		return err
	}
	defer log.Close()
	_, seekErr := log.Seek(t.offset, io.SeekStart)
	added, err := io.ReadAll(log)
	if err := errors.Join(seekErr, err); err != nil {
		return err
	}
	for line := range bytes.Lines(added[:bytes.LastIndexByte(added, '\n')+1]) {
		var entry auditEntry
		if err := json.Unmarshal(line, &entry); err != nil {
			return err
		}
		t.entries, t.offset = append(t.entries, entry), t.offset+int64(len(line))
	}
	return nil
}

func (t *auditTrail) count(matches func(auditEntry) bool) (n int) {
	for _, entry := range t.entries {
		if matches(entry) {
			n++
		}
	}
	return n
}

func isRequest(e auditEntry) bool { return e.Stage == received }

// isFrom goes by the node that an agent's token names.
func (e auditEntry) isFrom(node string) bool {
	return slices.Contains(e.User.Extra["authentication.kubernetes.io/node-name"], node)
}
