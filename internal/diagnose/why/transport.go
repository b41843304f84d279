package why

import (
	"regexp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpuwitness/gpuwitness/internal/diagnose/finding"
	"github.com/gpuwitness/gpuwitness/internal/diagnose/show"
	"github.com/gpuwitness/gpuwitness/internal/model"
)

// A transport's error lies with this node, with the path or with the peer, whatever the transport.
const (
	causeLocalError = "network-local-error"
	causePortDown   = "network-port-down"
	causePathError  = "network-path-error"
	causePeerError  = "network-peer-error"
	causeFlushed    = "network-flushed"
)

// completion matches a failed work completion of NCCL's by its status, an ibv_wc_status.
// Up to 2.19 that is "error 12", then "status=12", and from 2.28.7 "status=IBV_WC_RETRY_EXC_ERR(12)".
func completion(statuses string) string {
	return `Got completion .*with (error |status=(\w+\()?)(` + statuses + `)\b`
}

// efaError matches a failed request of libfabric's, or of NCCL's plugin for it, by the provider's text.
func efaError(texts string) patternSet {
	return after(texts, `completed with error`, `efa:cq:`, `EFA internal error`)
}

// socketError matches a failed call of NCCL's or Gloo's by the text of its errno.
func socketError(texts string) patternSet {
	return after(texts, `socket\w*(connect|progress)`, `Net : (Connect to|Call to)`, `Call to (connect|recv|send)`, `gloo`)
}

// localErrors are those that no peer can cause.
var localErrors = []signature{
	{anyOf(completion(`19|21`), `NET/IB.*async (\w+ )?event.*(local catastrophic error|device fatal)`).or(efaError(`Internal queue pair error`)), diagnosis{
		model.LayerNetwork, causeLocalError, "failed in NCCL because an RDMA adapter of its own node, {node}, reported a fatal error.", []string{
			askTheNode, scanTheNode, "kubectl cordon {node}",
		},
	}},
	{anyOf(completion(`1|2|3|4|6|8|14|17|18`), `local (protection|length|QP operation) error`, `async fatal event.*local access violation`, `ibv_reg_\w+ failed.*(Bad address|Invalid argument)`, `Unable to register MR`, `NET/OFI (Unable to|Could not|Couldn't) register memory`).
		or(efaError(`Invalid local key|Local memory registration|Invalid address handle|Message too long|(Invalid|Unsupported) operation type`)), diagnosis{
		model.LayerNetwork, causeLocalError, "failed in NCCL because the RDMA adapter of its own node, {node}, refused a transfer, mostly for want of access to the GPU's memory. The switches and the peer are not at fault.", []string{
			"# On the node, check that nvidia-peermem or DMA-BUF is in use, and that neither PCIe ACS nor the IOMMU blocks GPUDirect RDMA.",
			"# On EFA, also check that libfabric and aws-ofi-nccl are new enough for this NCCL. FI_LOG_LEVEL=warn gives libfabric's reason.",
			"# If it runs with NCCL_NET_GDR_LEVEL=LOC, that is the cause.",
			askTheNode, scanTheNode,
		},
	}},
	{anyOf(`NET/IB.*async (\w+ )?event.*port error`), diagnosis{
		model.LayerNetwork, causePortDown, "saw an InfiniBand or RoCE port of its own node, {node}, go down.", []string{
			askTheNode, "# On the node, ibstat gives each port's state. Check that port's cable, its transceiver and the switch.",
		},
	}},
}

// remoteErrors are those that a peer's death also brings about.
var remoteErrors = []signature{
	{anyOf(completion(`9|10|11|13|15|16`), `remote (access|operation|invalid request) error`, `RNR retry counter exceeded`).
		or(efaError(`previously (established|responsive)|handshake failed|reset by remote|Bad queue pair|Destination resource not ready|` +
			`Remote memory registration|Invalid address|at remote side|peer closed|Invalid receiver queue pair|Receiver (connection aborted|not ready)|` +
			`scatter-gather list|Unexpected status (received|returned)|Destination ENI is down`)), diagnosis{
		model.LayerNetwork, causePeerError, "failed in NCCL because a peer refused an RDMA transfer, or no longer took any. Look at that peer: its process has ended, or its adapter is at fault.", askTheWorkload,
	}},
	{anyOf(completion(`7|12|20`), `transport retry count(er)? exceeded`, `ibv_modify_qp failed.*(timed out|unreachable|No route)`, `status: 110 ibv_modify_qp failed`), diagnosis{
		model.LayerNetwork, causePathError, "got no answer from a peer over InfiniBand or RoCE: the path between them is broken or set up wrongly, or the peer died first.", slices.Concat([]string{
			"# If it never worked, check NCCL_IB_HCA and, on RoCE, NCCL_IB_GID_INDEX. ib_write_bw between the two nodes tests the path alone.",
			"# If it broke in mid-run, check the ports at both ends, and the switches:",
			askTheNode,
		}, askTheWorkload),
	}},
	{anyOf(`NET/OFI.*completed with error`).or(efaError(`Unreachable remote|Unresponsive (receiver|remote)`)), diagnosis{
		model.LayerNetwork, causePathError, "got no answer from a peer over EFA or another libfabric network: the path between them is closed, or the peer died first.", slices.Concat([]string{
			"# If it never worked: EFA needs both nodes in one zone, and a security group that allows all traffic from and to itself.",
			askTheNode,
		}, askTheWorkload),
	}},
	{socketError(`No route to host|Network is unreachable|Connection timed out|Software caused connection abort`), diagnosis{
		model.LayerNetwork, causePathError, "could not reach a peer over TCP: it chose the wrong interface, something blocks the path, or the peer is gone.", slices.Concat([]string{
			"# Check that NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME name the interface that joins the pods. Ranks use any port, so allow all:",
			"kubectl -n {ns} get networkpolicies",
		}, askTheWorkload),
	}},
	{anyOf(completion(`5`), `Work Request Flushed Error`), diagnosis{
		model.LayerNetwork, causeFlushed, "had its RDMA transfers cancelled after an earlier error, which is not in the end of its log.", slices.Concat([]string{
			"# The first `Got completion` line of any rank has the cause.", askTheNode,
		}, askTheWorkload),
	}},
}

// peerAddress matches "from peer 10.0.0.7<41312>" and "connect to 10.0.0.7<41312>". NCCL
// writes a host's name in the address's place if it has one.
var peerAddress = regexp.MustCompile(`\b(?:peer|to|from) ([\w.:-]+)(?:%\w+)?<\d+>`)

// transportError adds to a transport's error the peer that it names.
func (p *podAnalyzer) transportError(c container, d diagnosis, line string, said finding.Evidence) rankedFinding {
	rf := p.aboutContainer(c, d, said)
	if d.cause == causeLocalError || d.cause == causePortDown {
		rf.detail = p.pod.Spec.NodeName
		return rf
	}
	rf.mayFollow = true
	match := peerAddress.FindStringSubmatch(line)
	if match == nil {
		return rf
	}
	rf.peer = match[1]
	if owner := p.ownerOfAddress(rf.peer); owner != "" {
		rf.Evidence = append(rf.Evidence, evidencef(time.Time{}, "The peer %s is %s.", rf.peer, owner))
	} else {
		rf.Fix = append(rf.Fix, "# Find the peer:", "kubectl get pods,nodes -A -o wide | grep -wF -e "+show.Quote(rf.peer))
	}
	return rf
}

// ownerOfAddress names the node or the pod that has an address, if it is known.
func (p *podAnalyzer) ownerOfAddress(address string) string {
	for i := range p.Nodes {
		node := &p.Nodes[i]
		if slices.ContainsFunc(node.Status.Addresses, func(a corev1.NodeAddress) bool { return a.Address == address }) {
			return "node " + node.Name
		}
	}
	// A finished pod keeps its address in its status, though a later one may have it now.
	for i := range p.Pods {
		pod := &p.Pods[i]
		if pod.Status.PodIP == address && pod.Namespace == p.pod.Namespace && p.isInWorkloadWith(pod) {
			return "pod " + pod.Name + ", on node " + pod.Spec.NodeName
		}
	}
	return ""
}

func (p *podAnalyzer) isInWorkloadWith(other *corev1.Pod) bool {
	_, isShared := p.commonWorkload([]*corev1.Pod{p.pod, other})
	return isShared
}

// withCommonPeer says of a workload's errors that most of them name one peer, which makes that peer the suspect.
func withCommonPeer(findings []rankedFinding) []rankedFinding {
	counts, named := map[string]int{}, 0
	for _, rf := range findings {
		if rf.peer != "" && rf.relevance == current {
			counts[rf.peer]++
			named++
		}
	}
	for i := range findings {
		rf := &findings[i]
		if count := counts[rf.peer]; rf.peer != "" && count > 1 && 2*count > named {
			rf.Summary += " " + show.Count(count, "pod") + " name the same peer, " + rf.peer + ", so suspect that end."
		}
	}
	return findings
}
