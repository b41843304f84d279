package restart

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

func TestAnHTTPHookIsCalledOnceAtThePodsAddress(t *testing.T) {
	var address, port string
	calls := make(chan string, 2)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		calls <- r.Host + r.RequestURI + " " + r.Header.Get("X-Token")
		http.Redirect(w, r, "https://localhost:"+port, http.StatusFound) // by its name, another host
	}))
	address, port, _ = net.SplitHostPort(server.Listener.Addr().String())
	server.StartTLS()
	defer server.Close()
	hook := &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{
		Scheme: corev1.URISchemeHTTPS, Port: intstr.Parse(port), Path: "drain?wait=1",
		HTTPHeaders: []corev1.HTTPHeader{{Name: "X-Token", Value: "t"}, {Name: "Host", Value: "chat"}},
	}}
	if err := runHook(t.Context(), hook, address, nil, time.Minute); err != nil {
		t.Fatal(err)
	}
	if got := <-calls; got != "chat/drain?wait=1 t" || len(calls) > 0 {
		t.Errorf("got %q, and %d more", got, len(calls))
	}
	if err := runHook(t.Context(), hook, "", nil, time.Minute); err == nil {
		t.Error("with no address, it called the node")
	}
}

func TestAnHTTPHookIsFollowedOnItsHostAndLastsUntilItsAnswerEnds(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("/drain/", func(w http.ResponseWriter, _ *http.Request) { // to which it redirects /drain
		w.Header().Set("Content-Length", "100")
		fmt.Fprintln(w, "draining")
	})
	server := httptest.NewServer(mux)
	defer server.Close()
	address, port, _ := net.SplitHostPort(server.Listener.Addr().String())
	hook := &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{Port: intstr.Parse(port), Path: "/drain"}}
	// Only a caller that stays for the whole answer finds that it was cut short.
	if err := runHook(t.Context(), hook, address, nil, time.Minute); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("got %v", err)
	}
}

func TestAHookEndsWithTheGracePeriod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for seconds, want := range map[int64]time.Duration{5: 5 * time.Second, 600: 30 * time.Second} {
			began := time.Now()
			_ = runHook(t.Context(), &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: seconds}}, "", nil, 30*time.Second)
			if took := time.Since(began); took != want {
				t.Errorf("a sleep of %d s took %s", seconds, took)
			}
		}
	})
}
