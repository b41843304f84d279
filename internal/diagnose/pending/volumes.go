package pending

import (
	"fmt"
	"regexp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	volumehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
)

// A boundVolume is a volume of the pod's that only some nodes can reach.
type boundVolume struct {
	claim string
	*corev1.PersistentVolume
}

// claimNames lists the PersistentVolumeClaims that the pod mounts.
func (q *inquiry) claimNames() []string {
	var names []string
	for _, volume := range q.pod.Spec.Volumes {
		if volume.PersistentVolumeClaim != nil {
			names = append(names, volume.PersistentVolumeClaim.ClaimName)
		} else if volume.Ephemeral != nil {
			names = append(names, q.pod.Name+"-"+volume.Name)
		}
	}
	return names
}

func (q *inquiry) volumeClaims() []*corev1.PersistentVolumeClaim {
	var claims []*corev1.PersistentVolumeClaim
	for _, name := range q.claimNames() {
		if claim := named(q.objects.VolumeClaims, q.pod.Namespace, name); claim != nil {
			claims = append(claims, claim)
		}
	}
	return claims
}

func (q *inquiry) boundVolumes() []boundVolume {
	var volumes []boundVolume
	for _, claim := range q.volumeClaims() {
		if volume := named(q.objects.Volumes, "", claim.Spec.VolumeName); volume != nil && volume.Spec.NodeAffinity != nil {
			volumes = append(volumes, boundVolume{claim.Name, volume})
		}
	}
	return volumes
}

func (q *inquiry) outOfReach(node *candidate) []boundVolume {
	return where(q.volumes, func(volume boundVolume) bool {
		return volumehelpers.CheckNodeAffinity(volume.PersistentVolume, node.Labels) != nil
	})
}

func (q *inquiry) checkVolumes(node *candidate) {
	if len(q.outOfReach(node)) > 0 {
		node.block(volumeElsewhere, "")
	}
}

func (q *inquiry) explainVolumeElsewhere(g group) finding.Finding {
	volume := q.outOfReach(g.nodes[0])[0]
	found := scheduler(causeVolumeConflict, "The pod's volume claim %s can be used only on nodes with %s, which rules out %s.",
		volume.claim, describeTerms(demandsOf(volume.Spec.NodeAffinity.Required)), nodeNames(g.nodes))
	found.Evidence = facts("The claim %s is bound to the PersistentVolume %s.", volume.claim, volume.Name)
	found.Fix = []string{
		kubectl("describe", "pv", volume.Name),
		"# Add a node there that suits the pod, or copy the data to a new claim.",
		"# A StorageClass with volumeBindingMode: WaitForFirstConsumer makes new volumes where their pod can run.",
	}
	return found
}

var missingVolumeClaim = regexp.MustCompile(`persistentvolumeclaim "([^"]+)" not found`)

// explainVolumeClaims tells of a claim that holds the pod up on every node.
func (q *inquiry) explainVolumeClaims() []finding.Finding {
	if match := missingVolumeClaim.FindStringSubmatch(q.said.text); match != nil && named(q.objects.VolumeClaims, q.pod.Namespace, match[1]) == nil {
		found := scheduler(causeVolumeUnbound, "The pod mounts the PersistentVolumeClaim %s, which does not exist in the namespace %s.", match[1], q.pod.Namespace)
		found.Fix = slices.Concat([]string{kubectl("get", "pvc", "-n", q.pod.Namespace)}, q.change("Create the claim, or correct its name"))
		return []finding.Finding{found}
	}
	for _, claim := range q.volumeClaims() {
		if trouble := q.claimTrouble(claim); trouble != "" {
			found := scheduler(causeVolumeUnbound, "The pod waits for its PersistentVolumeClaim %s, which %s.", claim.Name, trouble)
			if events := q.objects.EventsAbout("PersistentVolumeClaim", claim.Namespace, claim.Name, claim.UID); len(events) > 0 {
				found.Evidence = append(found.Evidence, eventEvidence(events[len(events)-1]))
			}
			found.Fix = []string{kubectl("describe", "pvc", "-n", claim.Namespace, claim.Name), kubectl("get", "storageclasses,pv")}
			return []finding.Finding{found}
		}
	}
	return nil
}

// claimTrouble is empty for a claim that is bound, or that only waits for its pod
// to get a node: that is an effect, and no cause.
func (q *inquiry) claimTrouble(claim *corev1.PersistentVolumeClaim) string {
	className := volumehelpers.GetPersistentVolumeClaimClass(claim)
	class := named(q.objects.StorageClasses, "", className)
	waitsForPod := class != nil && class.VolumeBindingMode != nil && *class.VolumeBindingMode == storagev1.VolumeBindingWaitForFirstConsumer
	switch node := claim.Annotations[volumehelpers.AnnSelectedNode]; {
	case claim.DeletionTimestamp != nil:
		return "is being deleted"
	case claim.Status.Phase == corev1.ClaimLost:
		return "has lost its volume " + claim.Spec.VolumeName
	case claim.Status.Phase == corev1.ClaimBound:
		return ""
	case node != "":
		return "is unbound: its volume has not been provisioned yet for the node " + node
	case claim.Spec.VolumeName != "":
		return "is unbound: it names the volume " + claim.Spec.VolumeName + ", and has not been given it"
	case className == "":
		return "is unbound: it has no StorageClass, and no PersistentVolume matches it"
	case waitsForPod || class == nil && !q.said.mentions(clauseVolume):
		return ""
	case class == nil && len(q.objects.StorageClasses) > 0:
		return fmt.Sprintf("is unbound: its StorageClass %s does not exist", className)
	}
	return fmt.Sprintf("is unbound: the StorageClass %s has not provided a volume", className)
}

var unboundWording = regexp.MustCompile(`(?i)unbound|to bind|binding volumes|persistentvolumeclaim "|non-existent|free storage`)

func (q *inquiry) heardVolume(said statement) finding.Finding {
	found := scheduler(causeVolumeConflict, "The pod's volumes keep it off the nodes that could take it: %s.", said.text)
	if unboundWording.MatchString(said.text) {
		found = scheduler(causeVolumeUnbound, "A volume claim of the pod's is unbound: %s.", said.text)
	}
	found.Fix = []string{kubectl(append([]string{"describe", "pvc", "-n", q.pod.Namespace}, q.claimNames()...)...), kubectl("get", "storageclasses,pv")}
	return found
}
