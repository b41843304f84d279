package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
)

// An asker sends GETs down one connection, from the caller's goroutine.
// net/http's client would add two goroutines' wake-ups to each timing.
type asker struct {
	address string
	secure  bool
	conn    net.Conn
	reader  *bufio.Reader
}

type answer struct {
	verdict string
	body    []byte
}

func (a *asker) get(ctx context.Context, path string) (answer, error) {
	if err := a.connect(ctx); err != nil {
		return answer{}, err
	}
	deadline, _ := ctx.Deadline()
	_ = a.conn.SetDeadline(deadline) // the write would fail too
	got, err := a.exchange(path)
	if err != nil {
		a.close()
	}
	return got, err
}

func (a *asker) connect(ctx context.Context) error {
	if a.conn != nil {
		return nil
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", a.address)
	if err != nil {
		return err
	}
	if a.secure {
		conn = tls.Client(conn, &tls.Config{InsecureSkipVerify: true}) // gpud signs its own certificate, in memory
	}
	a.conn, a.reader = conn, bufio.NewReader(conn)
	return nil
}

func (a *asker) exchange(path string) (answer, error) {
	if _, err := io.WriteString(a.conn, "GET "+path+" HTTP/1.1\r\nHost: "+a.address+"\r\n\r\n"); err != nil {
		return answer{}, err
	}
	response, err := http.ReadResponse(a.reader, nil)
	if err != nil {
		return answer{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	verdict := response.Header.Get("X-Gpuwitness-Verdict")
	if response.StatusCode != http.StatusOK && verdict == "" {
		return answer{}, fmt.Errorf("%s answers %s: %s", path, response.Status, body)
	}
	if response.Close {
		a.close()
	}
	return answer{verdict, body}, err
}

// close drops the connection. The next GET makes another.
func (a *asker) close() {
	if a.conn != nil {
		_ = a.conn.Close()
		a.conn = nil
	}
}

func getJSON[T any](ctx context.Context, a *asker, path string) (decoded T, err error) {
	got, err := a.get(ctx, path)
	if err != nil {
		return decoded, err
	}
	return decoded, json.Unmarshal(got.body, &decoded)
}

// sumSeries adds up the series of a metric whose lines have label in them.
func sumSeries(exposition []byte, metric, label string) (sum int, found bool) {
	for line := range bytes.Lines(exposition) {
		if !bytes.HasPrefix(line, []byte(metric+"{")) || !bytes.Contains(line, []byte(label)) {
			continue
		}
		fields := bytes.Fields(line)
		if value, err := strconv.ParseFloat(string(fields[len(fields)-1]), 64); err == nil {
			sum, found = sum+int(value), true
		}
	}
	return sum, found
}
