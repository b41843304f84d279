package journal

import (
	"bytes"
	"encoding/binary"
	"hash/fnv"
	"io"
	"os"
	"slices"
)

// This file reads bbolt's pages without bbolt, which trusts them. One wrong byte
// can make it loop, or ask for more memory than there is, and its own Check
// faults in a goroutine of its own: recover helps with none of these.

// bbolt's file format, version 2. Numbers are in the machine's byte order.
const (
	pageSize    = 4096
	boltMagic   = 0xED0CDAED
	boltVersion = 2

	pageHeaderSize   = 16 // id, kind, count of elements, count of further pages
	elementSize      = 16
	bucketHeaderSize = 16 // root page, sequence
	metaSize         = 56 // up to its checksum

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10
	bucketFlag   = 0x01
)

var native = binary.NativeEndian

// A page holds at least its header.
type page []byte

func (p page) id() uint64       { return native.Uint64(p) }
func (p page) kind() uint16     { return native.Uint16(p[8:]) }
func (p page) count() int       { return int(native.Uint16(p[10:])) }
func (p page) overflow() uint64 { return uint64(native.Uint32(p[12:])) }

// An element is a branch's key and child, or a leaf's key, flags and value.
type element struct {
	key, value []byte
	flags      uint32
	child      uint64
}

func (p page) element(index int) (e element, ok bool) {
	at := pageHeaderSize + index*elementSize
	if at+elementSize > len(p) {
		return e, false
	}
	rest := p[at:]
	field := func(n int) uint64 { return uint64(native.Uint32(rest[4*n:])) }
	var start, keySize, valueSize uint64
	if p.kind() == branchPage {
		start, keySize, e.child = field(0), field(1), native.Uint64(rest[8:])
	} else {
		e.flags, start, keySize, valueSize = native.Uint32(rest), field(1), field(2), field(3)
	}
	if keySize == 0 || start+keySize+valueSize > uint64(len(rest)) {
		return e, false
	}
	e.key, e.value = rest[start:][:keySize], rest[start+keySize:][:valueSize]
	return e, true
}

// A commit is what a meta page says.
type commit struct {
	root, freelist, pages, number uint64
	alone                         bool // the other meta page is spoilt
}

// lastCommit chooses between the two meta pages as bbolt does.
func lastCommit(head []byte) (last commit, err error) {
	err = foreign()
	sound := 0
	for at := pageHeaderSize; at+metaSize+8 <= len(head); at += pageSize {
		meta := head[at:]
		if native.Uint32(meta) != boltMagic {
			continue
		}
		sum := fnv.New64a()
		sum.Write(meta[:metaSize])
		switch number := native.Uint64(meta[48:]); {
		case native.Uint64(meta[metaSize:]) != sum.Sum64():
			if err != nil {
				err = damaged("its header fails its checksum")
			}
		case native.Uint32(meta[4:]) != boltVersion || native.Uint32(meta[8:]) != pageSize:
			return commit{}, foreign()
		default:
			if sound++; err != nil || number > last.number {
				last = commit{root: native.Uint64(meta[16:]), freelist: native.Uint64(meta[32:]), pages: native.Uint64(meta[40:]), number: number}
			}
			err = nil
		}
	}
	last.alone = sound == 1
	return last, err
}

// walkPages checks that a file's pages form sorted trees and a list of free
// pages, with no page in two places. It returns the buckets, and shows visit
// each of their values, which it may not keep; that of a nested bucket is nil.
func walkPages(file *os.File, visit func(in bucket, key, value []byte)) (found []bucket, err error) {
	w, last, err := newWalker(file)
	if err != nil {
		return nil, err
	}
	err = w.walkTree(last.root, nil, func(top element) error {
		if top.flags != bucketFlag || len(top.value) < bucketHeaderSize {
			return damaged("a bucket is malformed")
		}
		name := bucket(top.key)
		found = append(found, name)
		return w.walkTree(native.Uint64(top.value), top.value[bucketHeaderSize:], func(e element) error {
			if e.flags != 0 {
				e.value = nil
			}
			visit(name, e.key, e.value)
			return nil
		})
	})
	if err != nil {
		return nil, err
	}
	return found, w.claimFreePages(last.freelist)
}

type walker struct {
	file    *os.File
	claimed []bool // by page
	spare   page   // done with, and free to be read into
}

func newWalker(file *os.File) (*walker, commit, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, commit{}, err
	}
	head := make([]byte, min(2*pageSize, info.Size()))
	if _, err := file.ReadAt(head, 0); err != nil {
		return nil, commit{}, unreadable(err)
	}
	last, err := lastCommit(head)
	if err != nil {
		return nil, commit{}, err
	}
	if last.pages > uint64(info.Size()/pageSize) {
		return nil, commit{}, truncated()
	}
	// After a reboot, one pass in order saves the walk a seek for every page. The
	// walk finds any error that matters again.
	_, _ = io.Copy(io.Discard, io.NewSectionReader(file, 0, min(info.Size(), maxFileBytes)))
	return &walker{file: file, claimed: make([]bool, last.pages)}, last, nil
}

func unreadable(err error) error {
	cause, _ := explain(err, "")
	return damaged("%s", cause)
}

func badPage(id uint64) error { return damaged("page %d is malformed", id) }

func (w *walker) claim(id uint64) error {
	if id < 2 || id >= uint64(len(w.claimed)) || w.claimed[id] {
		return damaged("page %d is out of place", id)
	}
	w.claimed[id] = true
	return nil
}

// read claims and returns a page, with those that it overflows into.
func (w *walker) read(id uint64) (page, error) {
	if err := w.claim(id); err != nil {
		return nil, err
	}
	header := make(page, pageHeaderSize)
	if _, err := w.file.ReadAt(header, int64(id)*pageSize); err != nil {
		return nil, unreadable(err)
	}
	if header.id() != id {
		return nil, badPage(id)
	}
	for further := range header.overflow() {
		if err := w.claim(id + 1 + further); err != nil {
			return nil, err
		}
	}
	size := int(1+header.overflow()) * pageSize
	whole := slices.Grow(w.spare[:0], size)[:size]
	w.spare = nil
	if _, err := w.file.ReadAt(whole, int64(id)*pageSize); err != nil {
		return nil, unreadable(err)
	}
	return whole, nil
}

// walkTree visits a bucket's leaf elements. A small bucket has no root page, and
// lies inline in its parent.
func (w *walker) walkTree(root uint64, inline page, visit func(element) error) (err error) {
	top := inline
	if root != 0 {
		if top, err = w.read(root); err != nil {
			return err
		}
	} else if len(top) < pageHeaderSize || top.id() != 0 || top.kind() != leafPage {
		return damaged("a bucket is malformed")
	}
	var previous []byte
	return w.walkPage(top, func(e element) error {
		if bytes.Compare(previous, e.key) >= 0 {
			return damaged("keys are out of order")
		}
		previous = append(previous[:0], e.key...)
		return visit(e)
	})
}

func (w *walker) walkPage(p page, visit func(element) error) error {
	if p.kind() != leafPage && (p.kind() != branchPage || p.count() == 0) {
		return badPage(p.id())
	}
	for index := range p.count() {
		e, ok := p.element(index)
		var err error
		switch {
		case !ok:
			err = badPage(p.id())
		case p.kind() == leafPage:
			err = visit(e)
		default:
			err = w.walkChild(e, visit)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *walker) walkChild(branch element, visit func(element) error) error {
	child, err := w.read(branch.child)
	if err != nil {
		return err
	}
	if first, ok := child.element(0); !ok || child.count() == 0 || !bytes.Equal(first.key, branch.key) {
		return badPage(child.id())
	}
	err = w.walkPage(child, visit)
	w.spare = child
	return err
}

// claimFreePages finds a page that is listed as free while it is in use, and so
// would be overwritten.
func (w *walker) claimFreePages(freelist uint64) error {
	p, err := w.read(freelist)
	if err != nil {
		return err
	}
	// A count of 0xFFFF has another meaning, but needs a file far over the limit.
	ids := p[pageHeaderSize:]
	if p.kind() != freelistPage || p.count() == 0xFFFF || p.count()*8 > len(ids) {
		return badPage(freelist)
	}
	for index := range p.count() {
		if err := w.claim(native.Uint64(ids[8*index:])); err != nil {
			return err
		}
	}
	return nil
}
