package cluster

import (
	"context"
	"io"
	"strconv"
	"strings"
)

const tailLines, tailBytes = 2000, 256 << 10

// LogTail returns the last 2,000 lines, within 256 KiB, of a container's log, or
// of that of its previous run.
func (c *Client) LogTail(ctx context.Context, namespace, pod, container string, previous bool) (string, error) {
	// The server's own limit cuts off the end, which is what matters, so it is only a backstop.
	const mostRead = 16 << 20
	ctx, cancel := context.WithTimeout(ctx, c.nodeTimeout())
	defer cancel()
	stream, err := c.get(Pods.resource, namespace).Name(pod).SubResource("log").Param("container", container).
		Param("previous", strconv.FormatBool(previous)).Param("tailLines", strconv.Itoa(tailLines)).
		Param("limitBytes", strconv.Itoa(mostRead)).Stream(ctx)
	if err != nil {
		return "", err
	}
	defer stream.Close()
	tail, err := io.ReadAll(io.LimitReader(stream, mostRead))
	return string(tail[max(len(tail)-tailBytes, 0):]), err
}

// IsFullTail reports whether LogTail has probably left out earlier lines.
func IsFullTail(tail string) bool {
	return len(tail) >= tailBytes || strings.Count(tail, "\n") >= tailLines
}

// LogHead returns the first 256 KiB that the node still has of a running container's log.
func (c *Client) LogHead(ctx context.Context, namespace, pod, container string) (string, error) {
	const size = 256 << 10
	ctx, cancel := context.WithTimeout(ctx, c.nodeTimeout())
	defer cancel()
	head, err := c.get(Pods.resource, namespace).Name(pod).SubResource("log").Param("container", container).
		Param("limitBytes", strconv.Itoa(size)).DoRaw(ctx)
	return string(head), err
}
