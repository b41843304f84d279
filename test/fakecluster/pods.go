package fakecluster

import (
	"bufio"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
)

// AgentPod returns the running and ready agent of a node. Its name is "agent-NODE".
func AgentPod(node string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "gpuwitness", Name: "agent-" + node, Labels: map[string]string{"app.kubernetes.io/name": "gpuwitness"}},
		Spec: corev1.PodSpec{
			NodeName: node, HostNetwork: true,
			Containers: []corev1.Container{{Name: "agent", Ports: []corev1.ContainerPort{{Name: "http", ContainerPort: 9479}}}},
		},
		Status: corev1.PodStatus{
			Phase:             corev1.PodRunning,
			Conditions:        []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
			ContainerStatuses: []corev1.ContainerStatus{{Name: "agent", Ready: true, State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}}},
		},
	}
}

func (c *Cluster) serveLog(w http.ResponseWriter, r *http.Request, pod string) {
	key := pod + "/" + r.FormValue("container")
	if r.FormValue("previous") == "true" {
		key += "/previous"
	}
	if log, ok := c.Logs[key]; ok {
		_, _ = io.WriteString(w, partOf(log, r)) // the caller may have gone
	} else {
		refuse(w, apierrors.NewBadRequest("there is no log of "+key))
	}
}

// partOf applies tailLines and then limitBytes, as the kubelet does.
func partOf(log string, r *http.Request) string {
	if count, err := strconv.Atoi(r.FormValue("tailLines")); err == nil {
		lines := slices.Collect(strings.Lines(log))
		log = strings.Join(lines[max(len(lines)-count, 0):], "")
	}
	if limit, err := strconv.Atoi(r.FormValue("limitBytes")); err == nil {
		log = log[:min(len(log), limit)]
	}
	return log
}

func (c *Cluster) serveProxy(w http.ResponseWriter, r *http.Request, pod, path string) {
	agent := c.Agents[pod]
	if agent == nil {
		refuse(w, apierrors.NewServiceUnavailable("error trying to reach service: connection refused"))
		return
	}
	r.URL.Path = path
	r.Header.Set("X-Forwarded-For", "192.0.2.1")
	agent.ServeHTTP(w, r)
}

// serveForward speaks only SPDY, as API servers before 1.30 do.
func (c *Cluster) serveForward(w http.ResponseWriter, r *http.Request, pod string) {
	if _, err := httpstream.Handshake(r, w, []string{portforward.PortForwardProtocolV1Name}); err != nil {
		return
	}
	opened := make(chan httpstream.Stream, 2)
	conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, replied <-chan struct{}) error {
		go func() {
			<-replied
			opened <- stream
		}()
		return nil
	})
	if conn == nil {
		return
	}
	defer conn.Close()
	streams := map[string]httpstream.Stream{}
	for len(streams) < 2 {
		select {
		case stream := <-opened:
			streams[stream.Headers().Get(corev1.StreamType)] = stream
		case <-conn.CloseChan():
			return
		}
	}
	data := streams[corev1.StreamTypeData]
	if serve := c.Ports[pod+":"+data.Headers().Get(corev1.PortHeader)]; serve != nil {
		serve(data)
	} else if err := c.answerOn(data, pod); err != nil {
		_, _ = io.Copy(streams[corev1.StreamTypeError], strings.NewReader(err.Error())) // the caller may have gone
	}
	for _, stream := range streams {
		stream.Close()
	}
	<-conn.CloseChan()
}

func (c *Cluster) answerOn(stream io.ReadWriter, pod string) error {
	asked := bufio.NewReader(stream)
	if _, err := asked.Peek(1); err != nil {
		return err
	}
	agent := c.Agents[pod]
	if agent == nil {
		return apierrors.NewServiceUnavailable("error forwarding port: connect: connection refused")
	}
	request, err := http.ReadRequest(asked)
	if err != nil {
		return err
	}
	answer := httptest.NewRecorder()
	agent.ServeHTTP(answer, request)
	response := answer.Result()
	defer response.Body.Close()
	return response.Write(stream)
}
