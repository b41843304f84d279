package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/gpuwitness/gpuwitness/test/simnode"
)

// patience bounds waits that end at once unless something is broken.
const patience = 30 * time.Second

// An agent is a running `gpuwitness agent`.
type agent struct {
	url, log string
	cancel   func()
	exited   chan struct{}
}

func startAgent(ctx context.Context, program string, node *simnode.Node, usualPort bool) (*agent, error) {
	address, err := freeAddress(ctx, usualPort)
	if err != nil {
		return nil, err
	}
	log, err := os.Create(filepath.Join(node.Dir, "agent.log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()

	ctx, cancel := context.WithCancel(ctx)
	cmd := exec.CommandContext(ctx, program, append([]string{"agent", "--listen=" + address}, node.AgentFlags()...)...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 5 * time.Second
	if err := cmd.Start(); err != nil {
		cancel()
		return nil, err
	}
	a := &agent{url: "http://" + address, log: log.Name(), cancel: cancel, exited: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // its log says why
		close(a.exited)
	}()
	return a, nil
}

func freeAddress(ctx context.Context, usualPort bool) (string, error) {
	address := "127.0.0.1:0"
	if usualPort {
		address = "127.0.0.1:9479"
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil && usualPort {
		return freeAddress(ctx, false)
	} else if err != nil {
		return "", err
	}
	return listener.Addr().String(), listener.Close()
}

func (a *agent) stop() {
	a.cancel()
	<-a.exited
}

// An answer is the agent's reply to a GET.
type answer struct {
	status        int
	verdict, body string
}

func (a *agent) get(ctx context.Context, path string) (answer, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, a.url+path, nil)
	if err != nil {
		return answer{}, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return answer{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return answer{response.StatusCode, response.Header.Get("X-Gpuwitness-Verdict"), strings.TrimSpace(string(body))}, err
}

// await asks until the answer is the wanted one. what names it for the error.
func (a *agent) await(ctx context.Context, path, what string, wanted func(answer) bool) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	last := "no answer"
	for {
		got, err := a.get(ctx, path)
		if err == nil && wanted(got) {
			return got, nil
		} else if err == nil {
			last = fmt.Sprint(got.status, " ", got.body)
		}
		select {
		case <-time.After(50 * time.Millisecond):
			continue
		case <-a.exited:
		case <-ctx.Done():
		}
		switch {
		case errors.Is(ctx.Err(), context.Canceled):
			return answer{}, errors.New("interrupted")
		case ctx.Err() == nil:
			return answer{}, a.withLog("the agent exited")
		default:
			return answer{}, a.withLog(fmt.Sprintf("%s: wanted %s, got %s", path, what, last))
		}
	}
}

// withLog adds the agent's log to a problem, before the clean-up removes it.
func (a *agent) withLog(problem string) error {
	log, _ := os.ReadFile(a.log)
	return fmt.Errorf("%s\nThe agent's log:\n%s", problem, log)
}
