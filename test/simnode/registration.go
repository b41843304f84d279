package simnode

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
)

// A Plugin is a device plugin as the simulated kubelet and an outsider see it: a
// socket, and the devices offered. RunPlugin is the one for a real kubelet.
type Plugin struct {
	node     *Node
	listener *net.UnixListener
	serving  sync.WaitGroup
	spokenTo atomic.Bool
}

// ListenPlugin makes a plugin's socket, in place of a stale one. The plugin has
// hung on start until Register is called.
func (n *Node) ListenPlugin() (*Plugin, error) {
	listener, err := listenUnix(filepath.Join(n.DevicePluginsDir(), pluginSocket))
	if err != nil {
		return nil, err
	}
	p := &Plugin{node: n, listener: listener}
	p.serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			if read, _ := conn.Read(make([]byte, 1)); read > 0 {
				p.spokenTo.Store(true)
			}
			_ = conn.Close()
		}
	})
	return p, nil
}

// Register offers every GPU. Kubelet.Offer then marks some, or all, unhealthy.
func (p *Plugin) Register() error { return p.node.Kubelet.Offer(GPUResource, p.node.uuids()...) }

// Kill is SIGKILL: the socket's file and the checkpoint stay, and the devices go.
func (p *Plugin) Kill() {
	_ = p.listener.Close()
	p.serving.Wait()
	p.node.Kubelet.DropOffers()
}

// SpokenTo reports whether any client has sent the plugin anything.
func (p *Plugin) SpokenTo() bool { return p.spokenTo.Load() }

// DropOffers empties every resource and leaves the checkpoint as it is, as the
// kubelet does when it starts and when a plugin disconnects.
func (k *Kubelet) DropOffers() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for resource := range k.offered {
		k.offered[resource] = nil
	}
}

// resetPluginSockets deletes the plugins' sockets and makes a new kubelet.sock,
// as a starting kubelet does. Nothing registers through it.
func (k *Kubelet) resetPluginSockets() error {
	dir := k.node.DevicePluginsDir()
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.Type() == fs.ModeSocket {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	if err != nil {
		return err
	}
	listener, err := listenUnix(filepath.Join(dir, "kubelet.sock"))
	if err != nil {
		return err
	}
	return listener.Close()
}

// listenUnix returns a listener whose file outlives it.
func listenUnix(socket string) (*net.UnixListener, error) {
	if err := makeRoomFor(socket); err != nil {
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket, Net: "unix"})
	if err == nil {
		listener.SetUnlinkOnClose(false)
	}
	return listener, err
}
