package probe

import (
	"net"
	"net/http"
	"net/url"
	"strings"
	"testing"
)

func portOf(t *testing.T, address string) string {
	t.Helper()
	u, err := url.Parse(address)
	if err != nil {
		t.Fatal(err)
	}
	return u.Port()
}

func TestPortAppliesToAnAddressWithoutOne(t *testing.T) {
	c := newContainer(t)
	c.agentSays(hit)
	port := portOf(t, c.env[hostVariable])
	c.run("live", "--port=1").want(t, exitFailed, xid31, "")
	c.env[hostVariable] = "127.0.0.1"
	c.run("live", "--port", port).want(t, exitFailed, xid31, "")
	c.run("live", "--port=http").want(t, exitOK, "", "want a number")
}

func TestCheckWithNoHostIsMadeAsTheKubeletWould(t *testing.T) {
	c := newContainer(t)
	c.agentSays(healthy)
	port := portOf(t, listen(t, func(w http.ResponseWriter, r *http.Request) {
		if host, _, _ := net.SplitHostPort(r.Host); host != "127.0.0.1" || !strings.HasPrefix(r.UserAgent(), "kube-probe/") {
			w.WriteHeader(http.StatusForbidden)
		}
	}))
	c.run("live", "--also", "http://:"+port+"/health").want(t, exitFailed, "http://localhost:"+port+"/health answered 403", "")
	c.env[podIPVariable] = "127.0.0.1"
	c.run("live", "--also", "http://:"+port+"/health").want(t, exitOK, "answered 200", "")
}
