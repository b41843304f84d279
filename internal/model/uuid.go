package model

import "regexp"

var gpuUUID = regexp.MustCompile(`^GPU-[[:xdigit:]]{8}(?:-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$`)

// IsGPUUUID reports whether text is a whole GPU's UUID, as the driver spells it.
func IsGPUUUID(text string) bool { return gpuUUID.MatchString(text) }
