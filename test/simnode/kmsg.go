package simnode

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// readerPatience is how long a full FIFO may stay full before records are lost.
const readerPatience = 2 * time.Second

func (n *Node) createLog(regularFile bool) error {
	if err := (state{"pid": "41000"}).write(n.path("sim", kernelState)); err != nil {
		return err
	}
	if regularFile {
		return replaceFile(n.Kmsg(), nil)
	}
	if err := unix.Mkfifo(n.Kmsg(), 0o644); err != nil {
		return fmt.Errorf("make the FIFO %s: %w", n.Kmsg(), err)
	}
	return nil
}

// Log writes each message to the kernel log as one record from the kernel.
func (n *Node) Log(messages ...string) error {
	return n.update(kernelState, func(kernel state) error { return n.logLocked(kernel, messages) })
}

// LogRaw writes text to the kernel log as it is. It uses no sequence number.
func (n *Node) LogRaw(text string) error {
	return n.update(kernelState, func(state) error { return n.writeLog([]string{text}) })
}

// SkipRecords leaves a gap in the sequence numbers, as an overrun does.
func (n *Node) SkipRecords(count int) error {
	return n.update(kernelState, func(kernel state) error {
		for range count {
			kernel.next("seq")
		}
		return nil
	})
}

func (n *Node) logLocked(kernel state, messages []string) error {
	const kernelWarning = 4
	records := make([]string, len(messages))
	for i, message := range messages {
		records[i] = fmt.Sprintf("%d,%d,%d,-;%s\n", kernelWarning, kernel.next("seq"), kernel.logClock().Microseconds(), escape(message))
	}
	return n.writeLog(records)
}

// escape spells a message as /dev/kmsg does.
func escape(message string) []byte {
	var escaped []byte
	for _, b := range []byte(message) {
		if b < ' ' || b >= 0x7f || b == '\\' {
			escaped = fmt.Appendf(escaped, `\x%02x`, b)
		} else {
			escaped = append(escaped, b)
		}
	}
	return escaped
}

// writeLog drops the records that a FIFO's reader is not there to take, as the
// kernel's ring does in the end. The sequence numbers show the gap.
func (n *Node) writeLog(records []string) error {
	log, err := os.OpenFile(n.Kmsg(), os.O_WRONLY|os.O_APPEND|unix.O_NONBLOCK, 0)
	if errors.Is(err, unix.ENXIO) {
		return nil
	} else if err != nil {
		return err
	}
	defer log.Close()
	for _, record := range records {
		_ = log.SetWriteDeadline(time.Now().Add(readerPatience)) // a regular file has no need of one
		_, err := log.WriteString(record)
		if errors.Is(err, unix.EPIPE) || errors.Is(err, os.ErrDeadlineExceeded) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return nil
}
