package server

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuwitness/gpuwitness/internal/api"
)

const largestOrder = 64 << 10

// An Admin carries out the orders that arrive on the admin socket. The caller
// is described for the log, and an error is shown to that caller as it is.
type Admin interface {
	Drill(ctx context.Context, caller string, request api.DrillRequest) (api.Drilled, error)
	Clear(ctx context.Context, caller string, request api.ClearRequest) (api.Cleared, error)
	Release(ctx context.Context, caller string, request api.ReleaseRequest) (api.Released, error)
}

type callerKey struct{}

// ServeAdmin answers on ListenAdmin's socket, whose mode is its only guard, until ctx
// ends. It then removes the socket.
func ServeAdmin(ctx context.Context, admin Admin, stateDir string, listener net.Listener) error {
	defer os.Remove(filepath.Join(stateDir, api.AdminSocket))
	mux := http.NewServeMux()
	mux.Handle("POST /drill", order(admin.Drill))
	mux.Handle("POST /clear", order(admin.Clear))
	mux.Handle("POST /release", order(admin.Release))
	server := &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: 5 * time.Second,
		IdleTimeout:       time.Minute,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, callerKey{}, callerOf(conn))
		},
	}
	return serve(ctx, server, listener)
}

func order[Request, Answer any](carryOut func(context.Context, string, Request) (Answer, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var request Request
		decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, largestOrder))
		decoder.DisallowUnknownFields() // half an order is worse than none
		if err := decoder.Decode(&request); err != nil {
			http.Error(w, fmt.Sprintf("the agent cannot read the request (%v): use the gpuwitness that it runs", err), http.StatusBadRequest)
			return
		}
		caller, _ := r.Context().Value(callerKey{}).(string)
		answer, err := carryOut(r.Context(), caller, request)
		if err != nil {
			http.Error(w, err.Error(), http.StatusUnprocessableEntity)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(answer) // it fails only if the caller has gone
	}
}

// callerOf has the kernel say who is at the other end.
func callerOf(conn net.Conn) string {
	caller := "unknown"
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return caller
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				caller = fmt.Sprintf("uid %d, pid %d", peer.Uid, peer.Pid)
			}
		})
	}
	return caller
}

// ListenAdmin opens the admin socket, for this user alone. The caller must hold
// the lock on stateDir, since whatever socket is there is taken to be stale.
func ListenAdmin(ctx context.Context, stateDir string) (listener net.Listener, err error) {
	if err := os.Remove(filepath.Join(stateDir, api.AdminSocket)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	err = api.WithAdminAddress(stateDir, func(address string) (err error) {
		listener, err = (&net.ListenConfig{Control: makePrivate}).Listen(ctx, "unix", address)
		return err
	})
	if socket, ok := listener.(*net.UnixListener); ok {
		socket.SetUnlinkOnClose(false) // its address may have held a descriptor that is closed now
	}
	return listener, err
}

// makePrivate runs before the socket is bound. Linux gives the file the socket's
// own mode, so there is no moment at which another user could connect.
func makePrivate(_, _ string, socket syscall.RawConn) (err error) {
	controlErr := socket.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) })
	return errors.Join(controlErr, err)
}
