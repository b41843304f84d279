package server

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/display"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// smallAgent has one GPU and one incident an hour ago. Its journal has that
// incident too, and two older ones on another GPU.
func smallAgent() stuckAgent {
	ref := model.ContainerRef{Namespace: "secret-ns", Pod: "secret-pod", UID: "secret-uid", Container: "secret-name"}
	owner := model.Owner{Kind: "Job", Name: "secret-job"}
	device := model.Device{
		UUID: "GPU-2f", PCI: "0000:3b:00", Index: model.Some(2),
		Users: []model.User{{PID: 7, Process: &model.Process{PodUID: ref.UID}}},
	}
	other := model.GPUName{UUID: "GPU-old"}
	return stuckAgent{
		snapshot: model.Snapshot{
			GPUs:       []model.GPU{{Device: device, Holders: []model.Holder{{ContainerRef: ref, Owner: owner}}}},
			Problems:   []model.Problem{{Message: "The plugin is down.", Private: "Its pod is secret-plugin."}},
			Unresolved: []model.Claim{{Container: ref}},
			Incidents: []*model.Incident{{
				Serial: 3, ID: "third", GPU: device.Name(), Last: time.Now().Add(-time.Hour), Comm: "secret-process", Lines: []string{"secret <line>"},
				Containers: []model.Involvement{{ContainerRef: ref, Owner: owner}},
			}},
		},
		archive: []*model.Incident{{Serial: 3, ID: "stale copy"}, {Serial: 2, ID: "second", GPU: other}, {Serial: 1, ID: "first", GPU: other}},
	}
}

func TestOnlyCallersOnTheNodeLearnNames(t *testing.T) {
	p := listen(t, smallAgent())
	for from, isTold := range map[string]bool{node: true, tenant: false} {
		for _, path := range []string{"/gpus", "/gpus?format=table", "/incidents", "/metrics"} {
			_, body := p.get(from, path, "X-Forwarded-For: "+node, "Authorization: Bearer")
			if strings.Contains(body, "secret") != isTold || !strings.Contains(body, "GPU-2f") {
				t.Errorf("%s from %s: %s", path, from, body)
			}
		}
	}
	if status, _ := p.get(tenant, "/incidents?pod=secret-pod"); status != http.StatusForbidden {
		t.Errorf("an outsider's guess at a name gets %d", status)
	}
}

func TestTheNodeIsItsLoopbackAndItsOwnAddresses(t *testing.T) {
	want := map[string]bool{"127.0.0.1": true, "127.9.9.9": true, "::1": true, "203.0.113.9": false, "2001:db8::9": false, "::": false}
	own, err := net.InterfaceAddrs()
	if err != nil {
		t.Fatal(err)
	}
	for _, address := range own {
		if ip := netip.MustParsePrefix(address.String()).Addr(); ip.Is6() && ip.IsLinkLocalUnicast() {
			want[ip.WithZone("veth7").String()] = false
		} else {
			want[ip.String()] = true
		}
	}
	var addresses nodeAddresses
	for caller, isNode := range want {
		if addresses.contains(netip.MustParseAddr(caller)) != isNode {
			t.Errorf("%s counts as the node: %t", caller, !isNode)
		}
	}
}

func TestAProbeIsJudgedWithItsCallersAddress(t *testing.T) {
	asked := make(chan model.Query, 1)
	p := listen(t, smallAgent(), func(s *Server) { s.Answered = func(query model.Query, _ model.Verdict) { asked <- query } })
	for from, want := range map[string]netip.Addr{node: {}, tenant: netip.MustParseAddr(tenant)} {
		p.get(from, "/probe/live?namespace=a&pod=b", "X-Forwarded-For: "+neighbour)
		if got := (<-asked).From; got != want {
			t.Errorf("a probe from %s is judged as from %s", from, got)
		}
	}
}

func TestOnlyTheTokenInTheFileShowsNamesInMetrics(t *testing.T) {
	path := filepath.Join(t.TempDir(), "token")
	p := listen(t, smallAgent(), func(s *Server) { s.token.path = path })
	isTold := func(route, authorization string) bool {
		status, body := p.get(tenant, route, "Authorization: "+authorization)
		if status != http.StatusOK {
			t.Errorf("%s with %q gets %d", route, authorization, status)
		}
		return strings.Contains(body, "secret")
	}
	if isTold("/metrics", "Bearer k3y") {
		t.Error("names are shown while there is no file")
	}
	// One server sees all the files, as when a Secret changes.
	for _, c := range []struct {
		file, authorization string
		want                bool
	}{
		{"k3y", "Bearer k3y", true},
		{"k3y\n", "bearer  k3y", true},
		{"\ufeffk3y\r\n", "Bearer k3y", true},
		{"\ufeffk3y\r\n", "Bearer \ufeffk3y", true},
		{"\xff\xfek\x003\x00y\x00\r\x00\n\x00", "Bearer k3y", true},
		{"new", "Bearer k3y", false},
		{"new", "Bearer new", true},
		{"k3y", "Bearer k3", false},
		{"k3y", "Bearer k3yy", false},
		{"k3y", "Basic k3y", false},
		{"k3y", "", false},
		{"", "Bearer ", false},
		{" \n", "Bearer ", false},
		{"k3y\nother\n", "Bearer k3y", false},
		{strings.Repeat("k", 2*longestToken), "Bearer " + strings.Repeat("k", longestToken+1), false},
		{"k3y", "Bearer k3y", true},
	} {
		if err := os.WriteFile(path, []byte(c.file), 0o600); err != nil {
			t.Fatal(err)
		}
		if isTold("/metrics", c.authorization) != c.want {
			t.Errorf("with the file %.20q, %.20q is told: %t", c.file, c.authorization, !c.want)
		}
	}
	if isTold("/gpus", "Bearer k3y") || isTold("/incidents", "Bearer k3y") {
		t.Error("the token opens more than /metrics")
	}
}

func TestIncidentFilters(t *testing.T) {
	agent := smallAgent()
	agent.archive = nil
	p := listen(t, agent)
	for query, matches := range map[string]bool{
		"since=2h": true, "since=3D": true, "since=30m": false, "since=2020-01-01T00:00:00+02:00": true, "since=": true,
		"gpu=2": true, "gpu=gpu-2F": true, "gpu=00000000:3B:00.0": true, "gpu=3": false,
		"namespace=secret-ns&pod=secret-pod": true, "namespace=other&pod=secret-pod": false,
	} {
		if status, body := p.get(node, "/incidents?"+query); status != http.StatusOK || strings.Contains(body, "GPU-2f") != matches {
			t.Errorf("%s: %d %s", query, status, body)
		}
	}
}

func TestIncidentsReachIntoTheJournal(t *testing.T) {
	p := listen(t, smallAgent())
	for query, want := range map[string]string{
		"": "third second first false", "limit=3": "third second first false", "limit=2": "third second true",
		"gpu=GPU-old&limit=1": "second true", "gpu=7": " false",
	} {
		var answer api.Incidents
		_, body := p.get(node, "/incidents?"+query)
		if err := json.Unmarshal([]byte(body), &answer); err != nil {
			t.Fatal(err)
		}
		var ids []string
		for _, incident := range answer.Incidents {
			ids = append(ids, incident.ID)
		}
		if got := fmt.Sprint(strings.Join(ids, " "), " ", answer.Truncated); got != want {
			t.Errorf("%q: got %s, want %s", query, got, want)
		}
		var whole strings.Builder
		if err := display.JSON(&whole, answer); err != nil || body != whole.String() {
			t.Errorf("%q: the stream is\n%s\nand the type is written as\n%s%v", query, body, &whole, err)
		}
	}
}

func TestMemoryAndJournalAreMergedInOrder(t *testing.T) {
	incidents := func(where string, serials ...uint64) (all []*model.Incident) {
		for _, serial := range serials {
			all = append(all, &model.Incident{Serial: serial, ID: fmt.Sprint(where, serial)})
		}
		return all
	}
	var ids []string
	for incident := range newestFirst(incidents("m", 1, 4, 7, 6, 9), slices.Values(incidents("j", 8, 6, 5, 4, 2))) {
		ids = append(ids, incident.ID)
	}
	if got, want := strings.Join(ids, " "), "m9 j8 m7 m6 j5 m4 j2 m1"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestStuckLoopFailsHealthz(t *testing.T) {
	p := listen(t, smallAgent())
	for _, from := range []string{node, tenant} {
		if status, _ := p.get(from, "/healthz"); status != http.StatusServiceUnavailable {
			t.Errorf("%s gets %d", from, status)
		}
	}
}
