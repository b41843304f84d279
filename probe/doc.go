// Package probe is both ends of /probe/live and /probe/ready: the agent's
// handler, and the program that a container runs to ask it.
//
// One rule shapes all of it: not knowing never kills. Only a verdict of "fail"
// from the agent, or one of the application's own checks, fails a probe.
package probe
