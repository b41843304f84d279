//go:build cgo

package driver

import (
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/NVIDIA/go-dcgm/pkg/dcgm"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/nvml/internal/wire"
)

// A session holds the groups and watches for one arrangement of GPUs and MIG devices.
type session struct {
	*engine
	arrangement arrangement
	gpus        []*engineGPU
	// places says where an Xid happened, for each entity whose Xids are watched.
	places map[dcgm.GroupEntityPair]wire.Sample

	gpuGroup, xidGroup dcgm.GroupHandle // the second adds the MIG devices
	xidField           dcgm.FieldHandle
	fields             []dcgm.Short // the readings that the engine agreed to watch
	undo               []func() error

	lastPoll model.Moment
}

type engineGPU struct {
	model.Device
	id            uint
	status        dcgm.EntityStatus // when the session began
	trouble       string            // why it is not watched
	hasRead       bool              // whether it has ever had readings
	lacksInstance bool              // whether the engine refused to watch one of its MIG devices
}

func (g *engineGPU) entity() dcgm.GroupEntityPair {
	return dcgm.GroupEntityPair{EntityGroupId: dcgm.FE_GPU, EntityId: g.id}
}

type arrangement struct {
	gpus     []uint
	mig      []dcgm.MigHierarchyInfo_v2
	knowsMIG bool // whether the engine gave that list
}

func (e *engine) survey() (found arrangement, err error) {
	if found.gpus, err = dcgm.GetEntityGroupEntities(dcgm.FE_GPU); err != nil {
		return found, e.failed("list the GPUs", err)
	}
	if e.missing("dcgmGetGpuInstanceHierarchy") == "" {
		// A node without MIG may refuse, and a lost engine shows at the next call.
		if hierarchy, err := dcgm.GetGPUInstanceHierarchy(); err == nil {
			found.mig, found.knowsMIG = slices.Clone(hierarchy.EntityList[:hierarchy.Count]), true
		}
	}
	return found, nil
}

func (e *engine) statusOf(gpu uint) dcgm.EntityStatus {
	if e.missing("dcgmGetGpuStatus") != "" {
		return dcgm.EntityStatusUnknown
	}
	return dcgm.GetGPUStatus(gpu)
}

// checkArrangement returns errRearranged if a new session would watch more.
func (s *session) checkArrangement() error {
	now, err := s.survey()
	if err != nil {
		return err
	}
	cameBack := func(g *engineGPU) bool { return g.trouble != "" && s.statusOf(g.id) != g.status }
	sameMIG := now.knowsMIG == s.arrangement.knowsMIG && slices.Equal(now.mig, s.arrangement.mig)
	if !slices.Equal(now.gpus, s.arrangement.gpus) || !sameMIG || slices.ContainsFunc(s.gpus, cameBack) {
		return errRearranged
	}
	return nil
}

func (s *session) open() (err error) {
	if s.arrangement, err = s.survey(); err != nil {
		return err
	}
	if s.gpuGroup, err = s.newGroup(); err == nil {
		s.xidGroup, err = s.newGroup()
	}
	if err != nil {
		return s.failed("create a group", err)
	}
	s.places = map[dcgm.GroupEntityPair]wire.Sample{}
	for _, id := range s.arrangement.gpus {
		s.addGPU(id)
	}
	if len(s.places) == 0 {
		if _, err := s.survey(); err != nil {
			return err // it is the engine that has gone
		}
		return fmt.Errorf("DCGM's host engine at %s can read no GPU: restart it once nvidia-smi works on the node, "+
			"or reboot if the kernel log holds Xid 119, which stops a restarted engine too", s.address)
	}
	s.addMIG()

	// Xids are stored as they come. The interval is that of the blanks between them.
	if s.xidField, err = s.watchFields(s.xidGroup, xidFields, time.Minute, wire.Horizon); err != nil {
		return s.failed("watch Xids", err)
	}
	for _, set := range readingSets {
		every := time.Duration(set.rounds) * s.period
		if _, err := s.watchFields(s.gpuGroup, set.fields, every, 2*every); err == nil {
			s.fields = append(s.fields, set.fields...)
		}
	}
	s.health.start(s.gpuGroup, s.missing("dcgmHealthSet", "dcgmHealthCheck"))
	return nil
}

func (s *session) close() {
	for _, undo := range slices.Backward(s.undo) {
		_ = undo() // an engine that is gone has nothing left to destroy
	}
}

// newName is for a group. The engine refuses one that another client has.
func newName() string { return "gpuwitness-" + rand.Text() }

func (s *session) newGroup() (dcgm.GroupHandle, error) {
	group, err := dcgm.CreateGroup(newName())
	if err == nil {
		s.undo = append(s.undo, func() error { return dcgm.DestroyGroup(group) })
	}
	return group, err
}

func (s *session) watchFields(group dcgm.GroupHandle, fields []dcgm.Short, every, keep time.Duration) (dcgm.FieldHandle, error) {
	handle, err := dcgm.FieldGroupCreate(newName(), fields)
	if err != nil {
		return handle, err
	}
	s.undo = append(s.undo, func() error { return dcgm.FieldGroupDestroy(handle) })
	const anyNumber = 0
	return handle, dcgm.WatchFieldsWithGroupEx(handle, group, every.Microseconds(), keep.Seconds(), anyNumber)
}

func (s *session) addGPU(id uint) {
	g := &engineGPU{id: id, status: s.statusOf(id)}
	s.gpus = append(s.gpus, g)
	if g.Device = s.identify(g.entity()); g.PCI == "" {
		g.Index, g.trouble = model.Some(int(id)), "the host engine cannot read its address"
		return
	}
	err := errors.Join(dcgm.AddEntityToGroup(s.gpuGroup, dcgm.FE_GPU, id), dcgm.AddEntityToGroup(s.xidGroup, dcgm.FE_GPU, id))
	if err != nil {
		g.trouble = "the host engine refuses to watch it"
		return
	}
	s.places[g.entity()] = wire.Sample{PCI: g.PCI}
}

// addMIG relies on the hierarchy listing a GPU instance before what is in it.
func (s *session) addMIG() {
	gpuInstances := map[dcgm.GroupEntityPair]dcgm.MigHierarchyInfo_v2{}
	for _, entry := range s.arrangement.mig {
		place, ok := s.places[entry.Parent]
		i := slices.IndexFunc(s.gpus, func(g *engineGPU) bool { return g.PCI == place.PCI })
		if !ok || i < 0 {
			continue
		}
		if dcgm.AddEntityToGroup(s.xidGroup, entry.Entity.EntityGroupId, entry.Entity.EntityId) != nil {
			s.gpus[i].lacksInstance = true
			continue
		}
		place.GPUInstance = model.Some(int(entry.Info.NvmlInstanceId))
		if entry.Entity.EntityGroupId == dcgm.FE_GPU_I {
			gpuInstances[entry.Entity] = entry
		} else {
			place.ComputeInstance = model.Some(int(entry.Info.NvmlComputeInstanceId))
			s.gpus[i].Instances = append(s.gpus[i].Instances, describeInstance(entry, gpuInstances[entry.Parent]))
		}
		s.places[entry.Entity] = place
	}
}
