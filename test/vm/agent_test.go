//go:build vm

package vm

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/gpuwitness/gpuwitness/test/await"
)

// onNode calls the guest's own loopback, through the proxy that guest.sh keeps open.
var onNode = &http.Client{
	Timeout:   patience,
	Transport: &http.Transport{Proxy: http.ProxyURL(&url.URL{Scheme: "socks5", Host: "127.0.0.1:1080"})},
}

// An agent is one in the guest, as its HTTP API shows it.
type agent struct {
	t    *testing.T
	port int
}

// gpusReply is what the tests read of /gpus. It is spelled out here, so that a
// change to the agent's own types cannot go unnoticed.
type gpusReply struct {
	Sources map[string]struct {
		State  string `json:"state"`
		Detail string `json:"detail"`
	} `json:"sources"`
	DevicePlugin struct {
		State string `json:"state"`
	} `json:"devicePlugin"`
	GPUs []gpuReply `json:"gpus"`
}

type gpuReply struct {
	State   string      `json:"state"`
	Xids    map[int]int `json:"xids"`
	Holders []holder    `json:"holders"`
}

type holder struct {
	UID string `json:"uid"`
}

type incident struct {
	ID         string `json:"id"`
	Codes      []int  `json:"codes"`
	Containers []struct {
		UID  string `json:"uid"`
		Role string `json:"role"`
	} `json:"containers"`
	Lines []string `json:"lines"`
}

// get waits for an answer, with any status.
func (a agent) get(path string) (body string, header http.Header) {
	a.t.Helper()
	waitFor(a.t, "an answer to "+path, func() error {
		request, err := http.NewRequestWithContext(a.t.Context(), http.MethodGet, fmt.Sprintf("http://127.0.0.1:%d%s", a.port, path), nil)
		if err != nil {
			return await.Hopeless(err)
		}
		response, err := onNode.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		text, err := io.ReadAll(response.Body)
		body, header = string(text), response.Header
		return err
	})
	return body, header
}

func (a agent) gpus() gpusReply {
	a.t.Helper()
	body, _ := a.get("/gpus")
	return decode[gpusReply](a.t, body)
}

func (a agent) incidents() []incident {
	a.t.Helper()
	body, _ := a.get("/incidents")
	return decode[struct {
		Incidents []incident `json:"incidents"`
	}](a.t, body).Incidents
}

// verdict returns the liveness verdict: ok, unknown or fail.
func (a agent) verdict(query url.Values) string {
	a.t.Helper()
	_, header := a.get("/probe/live?" + query.Encode())
	return header.Get("X-Gpuwitness-Verdict")
}

var droppedRecords = regexp.MustCompile(`(?m)^gpuwitness_kmsg_dropped_records_total\S* (\d+)$`)

// lostRecords returns how many records the agent says that the kernel overwrote.
func (a agent) lostRecords() int {
	a.t.Helper()
	body, _ := a.get("/metrics")
	match := droppedRecords.FindStringSubmatch(body)
	if match == nil {
		a.t.Fatalf("no line matches %s in:\n%s", droppedRecords, body)
	}
	lost, err := strconv.Atoi(match[1])
	if err != nil {
		a.t.Fatal(err)
	}
	return lost
}

func (a agent) waitForSources(names ...string) {
	a.t.Helper()
	waitFor(a.t, "the agent's sources", func() error {
		sources := a.gpus().Sources
		for _, name := range names {
			if source := sources[name]; source.State != "ok" {
				return fmt.Errorf("%s is %q: %s", name, source.State, source.Detail)
			}
		}
		return nil
	})
}

// waitForGPU waits until check accepts what /gpus says of the one GPU.
func (a agent) waitForGPU(what string, check func(gpuReply) error) {
	a.t.Helper()
	waitFor(a.t, what, func() error {
		gpus := a.gpus().GPUs
		if len(gpus) != 1 {
			return fmt.Errorf("the agent sees %d GPUs", len(gpus))
		}
		return check(gpus[0])
	})
}

func (a agent) waitForState(want string) {
	a.t.Helper()
	a.waitForGPU("a "+want+" GPU", func(gpu gpuReply) error {
		if gpu.State != want {
			return fmt.Errorf("it is %s", gpu.State)
		}
		return nil
	})
}

func (a agent) waitForHolders(pods ...pod) {
	a.t.Helper()
	a.waitForGPU("the GPU's holders", func(gpu gpuReply) error {
		for _, p := range pods {
			if !slices.Contains(gpu.Holders, holder{UID: p.uid}) {
				return fmt.Errorf("%s is not among %+v", p.name, gpu.Holders)
			}
		}
		return nil
	})
}

// count returns how often the GPU has had an Xid since the boot.
func (a agent) count(code int) (count int) {
	a.t.Helper()
	a.waitForGPU("the GPU", func(gpu gpuReply) error {
		count = gpu.Xids[code]
		return nil
	})
	return count
}

func (a agent) waitForCount(code, want int) {
	a.t.Helper()
	waitFor(a.t, fmt.Sprintf("Xid %d to be counted %d times", code, want), func() error {
		switch got := a.count(code); {
		case got < want:
			return fmt.Errorf("the count is %d", got)
		case got > want:
			return await.Hopeless(fmt.Errorf("the count is %d", got))
		}
		return nil
	})
}
