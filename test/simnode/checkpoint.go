package simnode

import (
	"encoding/json"
	"path/filepath"

	api "k8s.io/kubelet/pkg/apis/podresources/v1"
)

// checkpoint has the shape of the device manager's file. The checksum, which
// hashes the kubelet's own Go types, stays zero.
type checkpoint struct {
	Data struct {
		PodDeviceEntries  []checkpointEntry
		RegisteredDevices map[string][]string
	}
	Checksum uint64
}

type checkpointEntry struct {
	PodUID        string
	ContainerName string
	ResourceName  string
	DeviceIDs     map[int64][]string // by NUMA node
	AllocResp     []byte
}

func (k *Kubelet) checkpointLocked() error {
	var file checkpoint
	file.Data.RegisteredDevices = k.offered
	for _, pod := range k.pods {
		if pod.uid == "" {
			continue
		}
		for _, container := range pod.resources.GetContainers() {
			file.Data.PodDeviceEntries = append(file.Data.PodDeviceEntries, checkpointEntries(pod.uid, container)...)
		}
	}
	text, err := json.Marshal(file)
	if err != nil {
		return err
	}
	return replaceFile(filepath.Join(k.node.DevicePluginsDir(), "kubelet_internal_checkpoint"), text)
}

// checkpointEntries returns one entry for each resource that a container holds.
func checkpointEntries(uid string, container *api.ContainerResources) []checkpointEntry {
	var entries []checkpointEntry
	byResource := map[string]map[int64][]string{}
	for _, devices := range container.GetDevices() {
		resource := devices.GetResourceName()
		if byResource[resource] == nil {
			byResource[resource] = map[int64][]string{}
			entries = append(entries, checkpointEntry{uid, container.GetName(), resource, byResource[resource], []byte{}})
		}
		numa := int64(-1) // the kubelet's key for a device with no topology
		if nodes := devices.GetTopology().GetNodes(); len(nodes) > 0 {
			numa = nodes[0].GetID()
		}
		byResource[resource][numa] = append(byResource[resource][numa], devices.GetDeviceIds()...)
	}
	return entries
}
