// Package simulation plays seeded stories of a GPU node, whose truth is known, to the
// agent's real decisions. CONTRIBUTING.md says how to run it.
package simulation
