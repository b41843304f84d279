package simnode_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// The stand-in for NVML is tested through the real binding, in nvml/driver.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func dial(t *testing.T, socket string) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient("unix:"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestAGPUIsAnnouncedOnceBeforeItsFirstXid(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{LogFile: true})
	pid, err := node.StartProcess(simnode.Process{Comm: "a\nb"})
	must(t, err)
	must(t, node.Raise(simnode.Xid{GPU: 1, Code: 43, PID: pid}))
	must(t, node.Raise(simnode.Xid{GPU: 1, Code: 31, Via: simnode.ViaNVML}))
	must(t, node.Raise(simnode.Xid{GPU: 1, Code: 79}))

	want := fmt.Sprintf(`4,1,T,-;NVRM: GPU at PCI:0000:3b:00: %s
4,2,T,-;NVRM: GPU Board Serial Number: %s
4,3,T,-;NVRM: Xid (PCI:0000:3b:00): 43, pid=%d, name=a\x0ab, channel 0x00000008
4,4,T,-;NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.
4,5,T,-;NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.
`, node.GPUs[1].UUID, node.GPUs[1].Serial, pid)
	if got := regexp.MustCompile(`\d+,-;`).ReplaceAllString(readFile(t, node.Kmsg()), "T,-;"); got != want {
		t.Errorf("log:\n%s\nwant:\n%s", got, want)
	}
}

func TestSeparateWritersShareOneSequence(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{LogFile: true})
	var writers sync.WaitGroup
	for range 20 {
		other, err := simnode.Open(node.Dir)
		must(t, err)
		writers.Go(func() {
			if err := other.Log("hello"); err != nil {
				t.Error(err)
			}
		})
	}
	writers.Wait()
	records := slices.Collect(strings.Lines(readFile(t, node.Kmsg())))
	for i := range 20 {
		if !strings.HasPrefix(records[i], fmt.Sprintf("4,%d,", i+1)) {
			t.Errorf("record %d is %q", i+1, records[i])
		}
	}
}

func TestAnUnreadFIFOLeavesAGap(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{})
	must(t, node.Log("unread"))
	log, err := os.OpenFile(node.Kmsg(), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	must(t, err)
	defer log.Close()
	must(t, node.Log("read"))
	text, err := io.ReadAll(log)
	must(t, err)
	if !regexp.MustCompile(`^4,2,\d+,-;read\n$`).Match(text) {
		t.Errorf("log = %q, want only record 2", text)
	}
}

func TestAProcessReadsAsARealOne(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{})
	pid, err := node.StartProcess(simnode.Process{Started: 90 * time.Second, PodUID: "11-22"})
	must(t, err)
	proc, err := procfs.NewFS(node.ProcRoot())
	must(t, err)
	process, err := proc.Proc(pid)
	must(t, err)
	if stat, err := process.Stat(); err != nil || stat.Starttime != 9000 {
		t.Errorf("stat = %+v, %v; want a start at tick 9000", stat, err)
	}
	if fields := strings.Fields(readFile(t, fmt.Sprintf("%s/%d/stat", node.ProcRoot(), pid))); len(fields) != 52 {
		t.Errorf("stat has %d fields, want 52", len(fields))
	}
	if cgroups, err := process.Cgroups(); err != nil || !regexp.MustCompile(`pod11_22\.slice/.*-[0-9a-f]{64}\.scope$`).MatchString(cgroups[0].Path) {
		t.Errorf("cgroups = %+v, %v", cgroups, err)
	}
	must(t, node.EndProcess(pid))
	if _, err := proc.Proc(pid); err == nil {
		t.Error("the process outlived EndProcess")
	}
}

func TestPodsSurviveAKubeletRestart(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	list := func() []*podapi.PodResources {
		client := podapi.NewPodResourcesListerClient(dial(t, filepath.Join(node.PodResourcesDir(), "kubelet.sock")))
		answer, err := client.List(t.Context(), &podapi.ListPodResourcesRequest{})
		must(t, err)
		return answer.GetPodResources()
	}
	must(t, node.Kubelet.AddPod(simnode.Pod{
		Namespace: "ml", Name: "chat", UID: "u1",
		Containers: []simnode.Container{{Name: "server", Devices: []string{"a", "b"}}},
	}))
	checkpoint := readFile(t, filepath.Join(node.DevicePluginsDir(), "kubelet_internal_checkpoint"))
	if !strings.Contains(checkpoint, `"PodUID":"u1","ContainerName":"server","ResourceName":"nvidia.com/gpu","DeviceIDs":{"0":["a","b"]}`) {
		t.Errorf("checkpoint = %s", checkpoint)
	}

	node.Kubelet.AnswerEmpty(true)
	must(t, node.Kubelet.Restart())
	if pods := list(); len(pods) != 0 {
		t.Errorf("an empty answer has %v", pods)
	}
	node.Kubelet.AnswerEmpty(false)
	if pods := list(); len(pods) != 1 || len(pods[0].GetContainers()[0].GetDevices()) != 2 {
		t.Errorf("pods = %v, want chat with two devices", pods)
	}
	must(t, node.Kubelet.RemovePod("ml", "chat"))
	if pods := list(); len(pods) != 0 {
		t.Errorf("after RemovePod, pods = %v", pods)
	}
}

type registrar struct {
	pluginapi.UnimplementedRegistrationServer
	endpoints chan string
}

func (r registrar) Register(_ context.Context, request *pluginapi.RegisterRequest) (*pluginapi.Empty, error) {
	r.endpoints <- request.GetEndpoint()
	return &pluginapi.Empty{}, nil
}

func TestThePluginRegistersAgainWhenItsSocketGoes(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{GPUs: 2})
	_ = os.Remove(filepath.Join(node.DevicePluginsDir(), "kubelet.sock")) // nothing registers through the stand-in's
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", filepath.Join(node.DevicePluginsDir(), "kubelet.sock"))
	must(t, err)
	kubelet, registered := grpc.NewServer(), make(chan string, 10)
	pluginapi.RegisterRegistrationServer(kubelet, registrar{endpoints: registered})
	var running sync.WaitGroup
	t.Cleanup(func() {
		kubelet.Stop()
		running.Wait()
	})
	running.Go(func() { _ = kubelet.Serve(listener) })
	running.Go(func() {
		if err := node.RunPlugin(t.Context(), node.Dir, 3, slog.New(slog.DiscardHandler)); err != nil {
			t.Error(err)
		}
	})

	must(t, os.Remove(filepath.Join(node.DevicePluginsDir(), <-registered)))
	plugin := pluginapi.NewDevicePluginClient(dial(t, filepath.Join(node.DevicePluginsDir(), <-registered)))
	stream, err := plugin.ListAndWatch(t.Context(), &pluginapi.Empty{})
	must(t, err)
	offer, err := stream.Recv()
	must(t, err)
	if devices := offer.GetDevices(); len(devices) != 6 || devices[5].GetID() != node.GPUs[1].UUID+"::2" {
		t.Errorf("offered %v, want three replicas of each GPU", devices)
	}
}

func TestMistakesAreRefused(t *testing.T) {
	node := simnode.ForTest(t, simnode.Options{})
	_, reused := simnode.Create(node.Dir, simnode.Options{})
	_, unknownSymbol := simnode.Create(t.TempDir(), simnode.Options{WithoutSymbols: []string{"nvmlNope"}})
	_, absent := simnode.Open(t.TempDir())
	deep, err := simnode.Create(filepath.Join(t.TempDir(), strings.Repeat("x", 100)), simnode.Options{})
	must(t, err)
	for want, err := range map[string]error{
		"not empty":                    reused,
		"nvmlNope":                     unknownSymbol,
		"simnode init":                 absent,
		"shorter directory":            deep.Kubelet.Start(),
		"from 0 to 7":                  node.Raise(simnode.Xid{GPU: 8, Code: 31}),
		"log, nvml, both, dcgm or all": node.Raise(simnode.Xid{Code: 31, Via: "smoke"}),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("error = %v, want %q", err, want)
		}
	}
}
