package api

// ReasonClaimUnlisted is the Event of a pod with a GPU from DRA that the kubelet does
// not list, and that the agent therefore cannot protect.
const ReasonClaimUnlisted = "GPUClaimUnlisted"
