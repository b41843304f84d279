package server

import (
	"net"
	"net/netip"
	"sync"
	"time"
)

// addressesLast spares the kernel a listing of all addresses for each connection.
const addressesLast = time.Second

// nodeAddresses tells the node's own callers from all others. It goes by the
// connection alone: headers are the caller's to choose.
type nodeAddresses struct {
	mu     sync.Mutex
	own    map[netip.Addr]bool
	listed time.Time
}

// contains is false for a link-local IPv6 caller, whose address has a zone. That
// is as it should be: a pod may take, on its link, what the node has on another.
func (n *nodeAddresses) contains(caller netip.Addr) bool {
	if caller.IsLoopback() {
		return true
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if time.Since(n.listed) > addressesLast {
		n.list()
	}
	return n.own[caller]
}

func (n *nodeAddresses) list() {
	addresses, err := net.InterfaceAddrs()
	n.listed = time.Now()
	if err != nil {
		return // the last list stands
	}
	n.own = map[netip.Addr]bool{}
	for _, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			n.own[prefix.Addr()] = true
		}
	}
}
