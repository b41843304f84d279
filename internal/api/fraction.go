package api

// AsksForFraction reports whether a pod's annotations ask the KAI scheduler for a
// part of a GPU. Such a pod requests no GPU resource: another pod holds it.
func AsksForFraction(annotations map[string]string) bool {
	return annotations["gpu-fraction"] != "" || annotations["gpu-memory"] != ""
}

// AnnotationFractionContainer names the container that gets that part. By default
// the first one does.
const AnnotationFractionContainer = "gpu-fraction-container-name"
