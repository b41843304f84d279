package pending

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"

	"github.com/gpuwitness/gpuwitness/internal/api"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/cluster"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
)

// resourceClaimName is empty for a claim that has yet to be made from its template.
func (a *analyzer) resourceClaimName(claim corev1.PodResourceClaim) string {
	if claim.ResourceClaimName != nil {
		return *claim.ResourceClaimName
	}
	for _, status := range a.pod.Status.ResourceClaimStatuses {
		if status.Name == claim.Name && status.ResourceClaimName != nil {
			return *status.ResourceClaimName
		}
	}
	return ""
}

// comesFromDRA says that on this node the scheduler meets a request with a claim, which
// only it can judge. It does so wherever nothing is allocatable, but on a node that shows
// a device plugin the cause is that plugin.
func (a *analyzer) comesFromDRA(node *candidate, name corev1.ResourceName) bool {
	namesClass := strings.HasPrefix(string(name), resourcev1.ResourceDeviceClassPrefix) && a.attempt.count(clauseInsufficient, name) == 0
	if namesClass {
		return true
	}
	if !a.backedByDRA[name] || node.Allocatable[name] > 0 || node.Capacity[name] > 0 {
		return false
	}
	return pluginOn(node) == nil && !node.Is(api.NodePluginProblem)
}

var missingResourceClaim = regexp.MustCompile(`(?i)could not find ResourceClaim|resourceclaim\S* "[^"]+" not found|ResourceClaim not created yet`)

// explainMissingClaims tells of a DRA claim that does not exist. The scheduler does
// not try such a pod, and usually says nothing of it.
func (a *analyzer) explainMissingClaims() []finding.Finding {
	if a.attempt.text != "" && !missingResourceClaim.MatchString(a.attempt.text) {
		return nil
	}
	for _, claim := range a.pod.Spec.ResourceClaims {
		var found finding.Finding
		wouldBeKnown := a.attempt.text != "" || !a.objects.CouldNotRead(cluster.ResourceClaims)
		switch name := a.resourceClaimName(claim); {
		case name == "" && claim.ResourceClaimTemplateName != nil:
			found = scheduler(causeClaimMissing, "The pod waits for a ResourceClaim that has not been made from the template %s.",
				*claim.ResourceClaimTemplateName)
		case cluster.Find(a.objects.ResourceClaims, a.pod.Namespace, name) == nil && wouldBeKnown:
			found = scheduler(causeClaimMissing, "The pod waits for the ResourceClaim %s, which was not found in the namespace %s.", name,
				a.pod.Namespace)
		default:
			continue
		}
		if event := cluster.Newest(a.events, "FailedResourceClaimCreation"); event != nil {
			found.Evidence = append(found.Evidence, eventEvidence(event))
		}
		found.Fix = slices.Concat([]string{kubectl("get", "resourceclaims,resourceclaimtemplates", "-n", a.pod.Namespace)},
			a.change("Create it in the pod's namespace, or correct its name"))
		return []finding.Finding{found}
	}
	return nil
}

var missingClass = regexp.MustCompile(`device class (\S+) does not exist`)

func (a *analyzer) explainDRAClause(clause Clause) finding.Finding {
	found := scheduler("dra-claim-unallocated", "The pod's DRA claims cannot be met: %s.", clause.text)
	found.Fix = []string{
		"# No ResourceSlice means that the DRA driver is not running. Otherwise, see who holds the devices:",
		kubectl("get", "resourceslices"), kubectl("get", "resourceclaims", "-A"),
	}
	if strings.Contains(clause.text, "cannot allocate all claims") {
		found.Summary = "No node has free devices that match the pod's DRA claims: they are in use, the claim's selectors match none, or the DRA driver has published none."
	}
	if a.backedByDRA[a.gpu] {
		found.Evidence = facts(
			"A DeviceClass stands behind %s, so on a node with no device plugin the scheduler makes a DRA claim of the pod's request.", a.gpu)
	}
	if match := missingClass.FindStringSubmatch(clause.text); match != nil {
		found.Summary = fmt.Sprintf(
			"The pod's DRA claim asks for the device class %s, which does not exist: the name is wrong, or its driver is not installed.", match[1])
		found.Fix = []string{kubectl("get", "deviceclasses")}
	}
	for _, wanted := range a.pod.Spec.ResourceClaims {
		if claim := cluster.Find(a.objects.ResourceClaims, a.pod.Namespace, a.resourceClaimName(wanted)); claim != nil {
			found.Evidence = append(found.Evidence, facts("The claim %s %s.", claim.Name, describeClaim(claim))...)
			found.Fix = append(found.Fix, kubectl("describe", "resourceclaim", "-n", claim.Namespace, claim.Name))
		}
	}
	return found
}

func describeClaim(claim *resourcev1.ResourceClaim) string {
	if allocation := claim.Status.Allocation; allocation != nil {
		text := "is allocated"
		if allocation.NodeSelector != nil {
			text += " on nodes with " + describeTerms(labelRulesOf(allocation.NodeSelector))
		}
		users := show.Each(claim.Status.ReservedFor, func(user resourcev1.ResourceClaimConsumerReference) string { return user.Name })
		if len(users) > 0 {
			text += ", and reserved for " + show.Some(users, fewNames)
		}
		return text
	}
	var parts []string
	for _, request := range claim.Spec.Devices.Requests {
		switch exactly := request.Exactly; {
		case exactly == nil:
			parts = append(parts, "one of "+show.Count(len(request.FirstAvailable), "alternative"))
		case exactly.AllocationMode == resourcev1.DeviceAllocationModeAll:
			parts = append(parts, "all of a node's "+exactly.DeviceClassName)
		default:
			parts = append(parts, fmt.Sprintf("%d of %s", max(exactly.Count, 1), exactly.DeviceClassName))
		}
	}
	return "is not allocated, and asks for " + strings.Join(parts, " and ")
}
