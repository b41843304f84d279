package probe

import (
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

func TestInASandboxTheEnvironmentSaysWhoIsAsking(t *testing.T) {
	c := newContainer(t)
	c.agentSays(hit)
	c.env[podUIDVariable], c.env[containerVariable] = otherUID, "from-env"
	c.run("live")
	// gVisor gives each mount's root within the sandbox (pkg/sentry/vfs/mount.go).
	c.setMounts(mount("/", "/etc/hosts"), mount("/", c.terminationLog))
	if got := c.run("live"); got.status != exitFailed {
		t.Errorf("got %+v", got)
	}
	asked := c.questions()
	if len(asked) != 2 || asked[0].Who != (model.ContainerRef{UID: ownUID, Container: "server"}) {
		t.Fatalf("the mounts should outrank the environment, but it asked %+v", asked)
	}
	if asked[1].Who != (model.ContainerRef{UID: otherUID, Container: "from-env"}) || asked[1].Age.Known {
		t.Errorf("in the sandbox it asked %+v", asked[1])
	}
}

func TestAPodThatIsNotToldByNameAsksByItsUID(t *testing.T) {
	for pod, want := range map[string][]string{"vllm-0": {"", ownUID}, "another": {""}} {
		c := newContainer(t)
		var uids []string
		c.env[hostVariable] = listen(t, Handler(model.Liveness, func(query model.Query) model.Verdict {
			c.mu.Lock()
			defer c.mu.Unlock()
			if uids = append(uids, query.Who.UID); query.Who.UID == ownUID {
				return hit
			}
			return model.Verdict{Outcome: model.Unknown}
		}).ServeHTTP)
		got := c.run("live", "--namespace=serving", "--pod="+pod)
		c.mu.Lock()
		if diff := cmp.Diff(want, uids); diff != "" || (got.status == exitFailed) != (pod == "vllm-0") {
			t.Errorf("%s: got %+v, and the UIDs (-want +got):\n%s", pod, got, diff)
		}
		c.mu.Unlock()
	}
}
