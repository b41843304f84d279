// Package probe is both ends of /probe/live and /probe/ready: the agent's
// handler, and the program that a container runs to ask it.
//
// A probe that cannot get an answer passes. Only a verdict of "fail"
// from the agent, or one of the application's own checks, fails a probe.
package probe
