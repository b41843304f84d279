package podresources

import (
	"encoding/json"
	"os"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A checkpoint is the part of the kubelet's own record that podresources lacks.
type checkpoint struct {
	Data struct {
		PodDeviceEntries []struct {
			PodUID, ContainerName, ResourceName string
			DeviceIDs                           map[string][]string // by NUMA node
		}
		RegisteredDevices map[string][]string // the healthy ones, by resource
	}
}

// readCheckpoint returns an empty one if the file cannot be read.
func readCheckpoint(path string) (saved checkpoint) {
	if text, err := os.ReadFile(path); err != nil || json.Unmarshal(text, &saved) != nil {
		return checkpoint{}
	}
	return saved
}

// addPodUIDs fills in the UIDs that the checkpoint is sure of, so that probes
// can be answered without the API server. The file is not a public API, so if it
// is missing or its format has changed, pods are matched by name.
func addPodUIDs(claims []model.Claim, path string) {
	if len(claims) == 0 {
		return
	}
	saved := readCheckpoint(path)
	type key struct{ container, resource, device string }
	uids := map[key][]string{}
	for _, entry := range saved.Data.PodDeviceEntries {
		for _, devices := range entry.DeviceIDs {
			for _, device := range devices {
				k := key{entry.ContainerName, entry.ResourceName, device}
				if len(uids[k]) == 0 || uids[k][0] != entry.PodUID {
					uids[k] = append(uids[k], entry.PodUID)
				}
			}
		}
	}
	byPod := map[[2]string]string{} // one unambiguous device gives the UID for all of the pod's claims
	for _, claim := range claims {
		if found := uids[key{claim.Container.Container, claim.Device.Resource, claim.Device.ID}]; len(found) == 1 {
			byPod[[2]string{claim.Container.Namespace, claim.Container.Pod}] = found[0]
		}
	}
	for i := range claims {
		ref := &claims[i].Container
		ref.UID = byPod[[2]string{ref.Namespace, ref.Pod}]
	}
}
