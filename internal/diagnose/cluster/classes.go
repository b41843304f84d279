package cluster

import resourcev1 "k8s.io/api/resource/v1"

// DeviceClassesInto asks for the cluster's DeviceClasses, which Read adds to classes.
func DeviceClassesInto(classes *[]resourcev1.DeviceClass) Query {
	return global(resourcev1.SchemeGroupVersion, "deviceclasses", func(*Objects) *[]resourcev1.DeviceClass { return classes })
}
