package health

import (
	"strings"
	"testing"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

const warpException = "Graphics SM Warp Exception on (GPC 0, TPC 1, SM 0): Out Of Range Address"

func TestTimeSlicingNeighbourIsABystander(t *testing.T) {
	for _, hasAPI := range []bool{true, false} {
		n := newNodeWith(t, Config{}, hasAPI)
		a := n.start("a", whole(0, 0))
		n.start("b", whole(0, 1))
		n.observe(n.event(0, 31))
		n.xid(0, 31, &a.process)
		n.wantFailed(a)
		n.wait(time.Minute)
		n.wantIncidents("Xid 31 x1 a:culprit b:bystander")
	}
}

func TestWithoutAPidTheOnlyHolderIsChargedAfterAWait(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	n.xid(0, 13, nil, warpException)
	n.wait(9 * time.Second)
	n.wantFailed()
	n.wait(time.Second)
	n.wantFailed(chat)
	n.wantIncidents("Xid 13 x1 chat:culprit")
}

func TestWithoutAPidASharedGPUChargesNobody(t *testing.T) {
	n := newNode(t)
	n.start("a", whole(0, 0))
	b := n.start("b", whole(0, 1))
	n.xid(0, 13, nil, warpException)
	n.xid(0, 45, &b.process) // b's worker was killed for reasons of its own
	n.wait(time.Minute)
	n.wantFailed()
	if note := n.snapshot().Incidents[0].Note(); note == "" {
		t.Error("the incident does not say why nobody is charged")
	}
}

func TestALaterLineNamesTheCulprit(t *testing.T) {
	for code, detail := range map[int]string{
		43:  "Ch 00000008",
		109: "Ch 00000008, errorString CTX SWITCH TIMEOUT, Info 0x4c001",
		45:  "Ch 00000008 caused by previous Xid 13",
	} {
		n := newNode(t)
		a := n.start("a", whole(0, 0))
		n.start("b", whole(0, 1))
		n.xid(0, 13, nil, warpException)
		n.wait(5 * time.Second)
		n.xid(0, code, &a.process, detail)
		n.wantFailed(a)
		n.wantGPU(0, model.Healthy, model.NoAction)
		n.wantIncidents("Xid 13 x2 a:culprit b:bystander")
	}
}

func TestChannelsOwnerOutranksWhoeverWasCalling(t *testing.T) {
	n := newNode(t)
	owner, caller := n.start("owner", whole(0, 0)), n.start("caller", whole(0, 1))
	n.xid(0, 13, &caller.process, warpException)
	n.xid(0, 13, &owner.process, "Graphics Exception: ChID 0008, Class 0000cbc0")
	n.wait(time.Minute)
	n.wantFailed(owner)
}

func TestHostProcessTakesItsOwnBlame(t *testing.T) {
	n := newNode(t)
	n.start("chat", whole(0))
	n.observe(n.event(0, 31))
	n.xid(0, 31, &model.Process{PID: 77})
	n.wait(time.Second)
	n.xid(0, 43, nil)
	n.wait(time.Minute)
	n.wantFailed()
}

func TestPodThatRequestedNoGPUTakesItsOwnBlame(t *testing.T) {
	n := newNode(t)
	n.start("holder", whole(0))
	squatter := n.start("squatter")
	n.xid(0, 31, &squatter.process)
	n.wait(time.Minute)
	n.wantFailed(squatter)
	n.wantIncidents("Xid 31 x1 holder:bystander squatter:culprit")
}

func TestUnnamedPodsFaultSparesTheHolder(t *testing.T) {
	n := newNodeWith(t, Config{}, false)
	n.start("holder", whole(0))
	n.xid(0, 31, &model.Process{PID: 77, PodUID: "another", ContainerID: "x"})
	n.wait(time.Minute)
	n.wantFailed()
}

func TestHardwareFaultReachesUsersThatHoldNothingAndIgnoresItsPid(t *testing.T) {
	n := newNode(t)
	holder, squatter, monitor := n.start("holder", whole(0)), n.start("squatter"), n.start("monitor")
	n.devices[0].Users = []model.User{{PID: squatter.process.PID, Process: &squatter.process}}
	n.read()
	n.xid(0, 120, &monitor.process, "GSP task exception: load access fault")
	n.wantFailed(holder, squatter)
}

func TestInitContainersFaultSparesTheMainOne(t *testing.T) {
	n := newNode(t)
	pod := n.start("pod", whole(0))
	pod.Containers = []model.Container{{Name: "warm-up", Runs: []model.Run{{ContainerID: "init", Started: n.now.Wall.Add(-time.Minute)}}}, {Name: "main"}}
	n.observe(pod.Pod)
	n.xid(0, 31, &model.Process{PID: 5, PodUID: pod.UID, ContainerID: "init"})
	n.wait(time.Minute)

	n.wantFailed()
	if involved := n.snapshot().Incidents[0].Containers; len(involved) != 1 || involved[0].Container != "warm-up" || involved[0].Role != model.Culprit {
		t.Errorf("involved: %+v", involved)
	}
}

func TestReusedPidIsNotBlamed(t *testing.T) {
	n := newNode(t)
	n.start("a", whole(0, 0))
	b := n.start("b", whole(0, 1))
	young := b.process
	young.Started = n.now.Boot - 10*time.Second
	late := n.fault(xidLine(0, 31, &young), &young)
	late.Window.After = n.now.Boot - time.Minute
	n.observe(late)
	n.wait(time.Minute)
	n.wantFailed()
}

func TestProcessThatHasExitedIsKnownFromNVML(t *testing.T) {
	n := newNode(t)
	a := n.start("a", whole(0, 0))
	n.start("b", whole(0, 1))
	n.devices[0].Users = []model.User{{PID: a.process.PID, Process: &a.process, MemoryBytes: model.Some[uint64](1 << 30)}}
	n.read()
	if holders := n.gpu(0).Holders; holders[0].MemoryBytes.Value != 1<<30 || holders[1].MemoryBytes.Known {
		t.Errorf("holders: %+v", holders)
	}
	n.observe(n.fault(xidLine(0, 31, &a.process), nil))
	n.wantFailed(a)
}

func TestDyingRunsXidsNeverHitItsSuccessor(t *testing.T) {
	for _, knowsPid := range []bool{true, false} {
		for _, isNewPod := range []bool{true, false} {
			n := newNode(t)
			pod := n.start("web-0", whole(0))
			dying := &model.Process{}
			if *dying = pod.process; !knowsPid {
				dying = nil
			}
			if isNewPod {
				n.remove(pod)
				n.startNow("web-0", whole(0))
			} else {
				n.restart(pod)
			}
			n.wait(5 * time.Second)
			n.xid(0, 31, dying)
			n.wait(time.Minute)
			n.wantFailed()
		}
	}
}

func TestCulpritThatHasLeftIsStillNamed(t *testing.T) {
	n := newNode(t)
	job := n.start("job", whole(0))
	n.xid(0, 43, nil)
	n.wait(2 * time.Second)
	n.remove(job)
	n.wait(2 * time.Second)
	n.start("next", whole(0))
	n.wantFailed()
	n.wantIncidents("Xid 43 x1 job:culprit")
}

func TestMPSNeighboursGoDownWithTheCulprit(t *testing.T) {
	n := newNode(t)
	n.observe(model.Node{MPS: true})
	a, b := n.start("a", whole(0, 0)), n.start("b", whole(0, 1))
	n.start("elsewhere", whole(1, 0))
	n.xid(0, 31, &a.process)
	n.wantFailed(a, b)
	n.wantIncidents("Xid 31 x1 a:culprit b:victim")
}

func TestFaultOfTheMPSServerHitsItsClients(t *testing.T) {
	n := newNode(t)
	n.observe(model.Node{MPS: true})
	a, b, daemon := n.start("a", whole(0, 0)), n.start("b", whole(0, 1)), n.start("daemon")
	daemon.Owner.Kind = "DaemonSet"
	n.observe(daemon.Pod)
	fault := n.fault(xidLine(0, 31, &daemon.process), &daemon.process)
	fault.Comm = "nvidia-cuda-mps"
	n.observe(fault)
	n.wantFailed(a, b)
}

func TestTenantsOwnMPSServerDoesNotReachItsNeighbour(t *testing.T) {
	n := newNode(t)
	tenant, neighbour := n.start("tenant", whole(0, 0)), n.start("neighbour", whole(0, 1))
	n.devices[0].Users = []model.User{
		{PID: tenant.process.PID, Process: &tenant.process, MPSClient: true},
		{PID: neighbour.process.PID, Process: &neighbour.process},
	}
	n.read()
	fault := n.fault(xidLine(0, 31, &tenant.process), &tenant.process)
	fault.Comm = "nvidia-cuda-mps"
	n.observe(fault)
	n.wantFailed(tenant)
}

func TestMIGFaultStaysInItsInstance(t *testing.T) {
	for name, raise := range map[string]func(n *node){
		"printed": func(n *node) {
			n.log("NVRM: Xid (PCI:0000:10:00 GPU-I:05): 94, Contained: SM (0x1). RST: No, D-RST: No")
		},
		"from NVML, after the line": func(n *node) {
			n.xid(0, 94, nil)
			event := n.event(0, 94)
			event.GPUInstance = model.Some(5)
			n.observe(event)
		},
		"from NVML, before the line": func(n *node) {
			event := n.event(0, 94)
			event.GPUInstance = model.Some(5)
			n.observe(event)
			n.xid(0, 94, nil)
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			hit := n.start("hit", model.DeviceID{ID: "MIG-a", InstanceUUID: "MIG-a"})
			other := n.start("other", model.DeviceID{ID: "MIG-b", InstanceUUID: "MIG-b"})
			n.want(model.Unknown, n.query(hit, model.Liveness)) // unresolved so far
			n.devices[0].Instances = []model.Instance{{UUID: "MIG-a", GPUInstance: 5}, {UUID: "MIG-b", GPUInstance: 6}}
			n.devices[0].Users = []model.User{{PID: other.process.PID, Process: &other.process}}
			n.read()

			raise(n)
			n.wait(time.Minute)
			n.wantFailed(hit)
			n.wantIncidents("Xid 94 x1 hit:victim other:bystander")
		})
	}
}

func TestPodKeepsItsGPUThroughAnEmptyAnswer(t *testing.T) {
	n := newNode(t)
	chat := n.start("chat", whole(0))
	n.observe(model.Allocations{Asked: n.now.Boot})
	n.wait(time.Hour)
	n.xid(0, 95, nil)
	n.wantFailed(chat)
}

func TestNewPodDoesNotInheritItsNamesakesGPU(t *testing.T) {
	n := newNode(t)
	old := n.start("web-0", whole(0))
	asked := n.now.Boot
	n.wait(time.Second)
	n.pods = nil
	replacement := &testPod{Pod: model.Pod{Namespace: "ml", Name: "web-0", UID: "new"}}
	n.restart(replacement)
	byName := old.ref()
	byName.UID = ""
	n.observe(model.Allocations{Asked: asked, Claims: []model.Claim{{Container: byName, Device: whole(0)}}})
	n.wait(5 * time.Second)

	n.xid(0, 95, nil)
	n.want(model.Unknown, n.query(replacement, model.Liveness))
}

func TestTenantCannotPassForTheMPSServer(t *testing.T) {
	for _, comm := range []string{"python3", "nvidia-cuda-mps"} {
		t.Run(comm, func(t *testing.T) {
			n := newNode(t)
			n.observe(model.Node{MPS: true})
			a := n.start("a", whole(0, 0))
			other := n.start("other", whole(1, 0))
			fault := n.fault(xidLine(0, 31, &other.process), &other.process)
			fault.Comm = comm
			n.observe(fault)
			n.want(model.OK, n.query(a, model.Liveness))
		})
	}
}

func TestTwoMIGInstancesCanFaultTogether(t *testing.T) {
	n := newNode(t)
	n.devices[0].Instances = []model.Instance{{UUID: "MIG-a", GPUInstance: 5}, {UUID: "MIG-b", GPUInstance: 6}}
	n.read()
	a := n.start("a", model.DeviceID{ID: "MIG-a", InstanceUUID: "MIG-a"})
	b := n.start("b", model.DeviceID{ID: "MIG-b", InstanceUUID: "MIG-b"})
	for _, gi := range []int{5, 6} {
		n.xid(0, 94, nil)
		event := n.event(0, 94)
		event.GPUInstance = model.Some(gi)
		n.observe(event)
		n.wait(500 * time.Millisecond)
	}
	n.watch(time.Minute)
	n.wantFailed(a, b)
}

func TestRepeatedTimeoutsStayWithTheirException(t *testing.T) {
	n := newNode(t)
	a := n.start("a", whole(0, 0))
	n.start("b", whole(0, 1))
	n.xid(0, 13, &a.process)
	for range 9 {
		n.wait(4 * time.Second)
		n.xid(0, 109, &a.process, "Ch 00000008, errorString CTX SWITCH TIMEOUT, Info 0x4c001")
	}
	n.wantFailed(a)
}

func TestHostFaultSparesTheNodeScope(t *testing.T) {
	host := &model.Process{PID: 77}
	for name, happen := range map[string]func(n *node){
		"line":               func(n *node) { n.xid(0, 31, host) },
		"line and NVML echo": func(n *node) { n.xid(0, 31, host); n.observe(n.event(0, 31)) },
		"13 then its owner":  func(n *node) { n.xid(0, 13, nil, warpException); n.xid(0, 13, host) },
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			p := n.start("p", whole(1))
			happen(n)
			n.watch(20 * time.Second)
			n.want(model.OK, model.Query{WholeNode: true, Age: n.query(p, model.Liveness).Age})
		})
	}
}

func TestEchoDoesNotDelayTheNews(t *testing.T) {
	n := newNode(t)
	p := n.start("p", whole(0))
	n.xid(0, 31, &p.process)
	n.observe(n.event(0, 31))
	began := n.now.Boot
	for len(n.news) == 0 && n.now.Boot-began < time.Minute {
		n.watch(time.Second)
	}
	if took := n.now.Boot - began; took > 2*time.Second {
		t.Fatalf("news after %s", took)
	}
}

func TestMPSServerOfAMIGInstanceTakesItsClients(t *testing.T) {
	n := newNode(t)
	n.observe(model.Node{MPS: true})
	n.devices[0].Instances = []model.Instance{{UUID: "MIG-a", GPUInstance: 5}}
	n.read()
	a := n.start("a", model.DeviceID{ID: "MIG-a::0", InstanceUUID: "MIG-a", Replica: true})
	b := n.start("b", model.DeviceID{ID: "MIG-a::1", InstanceUUID: "MIG-a", Replica: true})
	server := &model.Process{PID: 77}
	fault := n.fault(xidLine(0, 31, server), server)
	fault.Comm, fault.GPUInstance = "nvidia-cuda-mps", model.Some(5)
	n.observe(fault)
	n.watch(20 * time.Second)
	n.wantFailed(a, b)
}

func TestClassErrorNamesItsChannel(t *testing.T) {
	n := newNode(t)
	a, _ := n.start("a", whole(0, 0)), n.start("b", whole(0, 1))
	n.xid(0, 69, &a.process, "Class Error: ChId 0010, Class 0000c597, Offset 00001b0c, Data 1000f010, ErrorCode 00000004")
	n.watch(20 * time.Second)
	n.wantFailed(a)
}

func TestLeftoverProcessSparesLaterRuns(t *testing.T) {
	for _, name := range []string{"two runs back", "API down"} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			p := n.start("p", whole(0))
			old := p.process
			if name == "API down" {
				n.set(model.Kubernetes, model.SourceDown)
				n.hasAPI = false
			}
			n.restart(p)
			n.watch(30 * time.Second)
			if name == "two runs back" {
				n.restart(p)
				n.watch(30 * time.Second)
			}
			n.xid(0, 31, &old)
			n.watch(20 * time.Second)
			n.wantFailed()
		})
	}
}

func TestThreadNameCannotForgeAChannel(t *testing.T) {
	for _, comm := range []string{"python3", "a, Ch 00000008"} {
		t.Run(comm, func(t *testing.T) {
			n := newNode(t)
			caller, buggy := n.start("caller", whole(0, 0)), n.start("buggy", whole(0, 1))
			n.observe(n.fault(strings.Replace(xidLine(0, 13, &caller.process, warpException), "python3", comm, 1), &caller.process))
			n.wait(5 * time.Second)
			n.xid(0, 109, &buggy.process, "Ch 00000008, errorString CTX SWITCH TIMEOUT, Info 0x4c001")
			n.watch(20 * time.Second)
			q := n.query(buggy, model.Liveness)
			q.FailOn = model.FailOnHardware
			n.want(model.OK, q)
		})
	}
}

func TestStaticPodsWithServersOfTheirOwnAreApart(t *testing.T) {
	n, a, b := newSharedGPU(t)
	a.process.PodUID, b.process.PodUID = "hasha", "hashb"
	serverA, serverB := a.process, b.process
	serverA.PID, serverB.PID = 1, 2
	n.use(&a.process, &b.process, &serverA, &serverB)
	n.devices[0].Users[0].MPSClient, n.devices[0].Users[1].MPSClient = true, true
	n.read()
	n.xid(0, 31, &a.process)
	n.wantFailed(a)
}

func TestRepeatsOfOneHungKernelRestartOnce(t *testing.T) {
	for _, who := range []string{"pid unknown", "pid gone"} {
		t.Run(who, func(t *testing.T) {
			n := newNode(t)
			p := n.start("p", whole(0))
			old := p.process
			n.xid(0, 13, &old)
			n.wantFailed(p)
			for i := range 25 {
				n.watch(4 * time.Second)
				if i == 2 {
					n.restart(p)
				}
				const words = "Ch 00000008, errorString CTX SWITCH TIMEOUT, Info 0x4c001"
				if who == "pid gone" {
					n.log(xidLine(0, 109, &old, words))
				} else {
					n.xid(0, 109, nil, words)
				}
			}
			n.watch(20 * time.Second)
			n.wantFailed()
		})
	}
}
