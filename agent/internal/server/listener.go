package server

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// mostConnections is for the whole port. Two thirds are kept for the node, as
	// the kubelet fails an httpGet probe that gets no answer.
	mostConnections = 768
	// fairShare is how many connections one address may have, and not be the first to lose one.
	fairShare = 8
	// mostUnsent bounds what the kernel holds, at the agent's cost, of an unread answer.
	mostUnsent = 32 << 10
)

// A listener accepts every connection, and makes room by closing another. Were
// it to wait for room, the kubelet would be in the queue behind a flood.
type listener struct {
	*net.TCPListener
	isNode        func(netip.Addr) bool
	node, outside *pool
}

func newListener(tcp *net.TCPListener, room int, isNode func(netip.Addr) bool) listener {
	// Connections inherit these options. A kernel that lacks one still serves.
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, mostUnsent)
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(writeTimeout.Milliseconds()))
		})
	}
	return listener{tcp, isNode, newPool(room - room/3), newPool(room / 3)}
}

// connectionRoom leaves half of the process's file descriptors to the rest of the agent.
func connectionRoom() int {
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return mostConnections
	}
	return int(min(mostConnections, files.Cur/2))
}

func (l listener) Accept() (net.Conn, error) {
	tcp, err := l.AcceptTCP()
	if err != nil {
		return nil, err
	}
	remote, _ := tcp.RemoteAddr().(*net.TCPAddr)
	// An address that cannot be read must not pass for the node's.
	from := cmp.Or(remote.AddrPort().Addr().Unmap(), netip.IPv6Unspecified())
	if l.isNode(from) {
		return &conn{TCPConn: tcp, pool: l.node}, nil
	}
	return &conn{TCPConn: tcp, pool: l.outside, from: from}, nil
}

// A pool is room for so many connections.
type pool struct {
	room int

	mu    sync.Mutex
	open  int
	peers map[netip.Addr]*peer
}

// A peer is the callers at one address. The node is one peer, whatever address it uses.
type peer struct {
	conns []*conn // guarded by the pool's mu
	// turn is held by the one request of an outside peer that is in a lane or in line for it.
	turn chan struct{}
}

func newPool(room int) *pool { return &pool{room: room, peers: map[netip.Addr]*peer{}} }

func (p *pool) add(c *conn) {
	p.mu.Lock()
	if p.peers[c.from] == nil {
		p.peers[c.from] = &peer{turn: make(chan struct{}, 1)}
	}
	c.peer = p.peers[c.from]
	c.peer.conns = append(c.peer.conns, c)
	var surplus *conn
	if p.open++; p.open > p.room {
		surplus = p.nextToCloseLocked()
	}
	p.mu.Unlock()
	if surplus != nil {
		surplus.shed()
	}
}

// nextToCloseLocked returns the connection that has gone longest unserved: of
// the peer that has the most, or of all if none has more than its share.
func (p *pool) nextToCloseLocked() *conn {
	var candidates []*conn
	for _, other := range p.peers {
		if len(other.conns) > max(fairShare, len(candidates)) {
			candidates = other.conns
		}
	}
	if candidates == nil {
		for _, other := range p.peers {
			candidates = append(candidates, other.conns...)
		}
	}
	return slices.MinFunc(candidates, func(a, b *conn) int { return cmp.Compare(a.lastServed.Load(), b.lastServed.Load()) })
}

// remove may be called again for the same connection.
func (p *pool) remove(c *conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.Index(c.peer.conns, c)
	if i < 0 {
		return
	}
	p.open--
	if c.peer.conns = slices.Delete(c.peer.conns, i, i+1); len(c.peer.conns) == 0 {
		delete(p.peers, c.from)
	}
}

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
