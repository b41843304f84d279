// Package gpu tests the agent on a real GPU. Its tests have the build tag "gpu":
// run them with "make test-gpu".
package gpu
