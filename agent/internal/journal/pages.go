package journal

import (
	"bytes"
	"encoding/binary"
	"hash/fnv"
	"io"
	"os"
)

// bbolt trusts the page numbers and lengths in its file, and so does its Check: one
// wrong byte can make either loop or run out of memory, and recover does not help.
// This file bounds them, so that verify can leave the rest to bbolt.

// bbolt's page layout. Numbers are in the machine's byte order.
const (
	pageSize         = 4096
	pageHeaderSize   = 16 // id, kind, count of elements, count of further pages
	elementSize      = 16
	bucketHeaderSize = 16 // root page, sequence

	branchPage   = 0x01
	leafPage     = 0x02
	metaPage     = 0x04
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

// bbolt's meta pages, version 2. It has no API to read them from a damaged file.
const (
	boltMagic   = 0xED0CDAED
	boltVersion = 2
	metaSize    = 56 // up to its checksum
)

// A commit is what a meta page says.
type commit struct {
	root, freelist, pages, number uint64
	otherIsDamaged                bool // the other meta page cannot be used
}

// hasMetaHeaders reports whether both meta pages still say that they are meta pages.
func hasMetaHeaders(head []byte) bool {
	first, second := page(head), page(head[pageSize:])
	return first.id() == 0 && first.kind() == metaPage && second.id() == 1 && second.kind() == metaPage
}

// lastCommit chooses between the two meta pages as bbolt does.
func lastCommit(head []byte) (last commit, err error) {
	err = errForeign
	valid := 0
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
			return commit{}, errForeign
		default:
			if valid++; err != nil || number > last.number {
				last = commit{
					root: native.Uint64(meta[16:]), freelist: native.Uint64(meta[32:]),
					pages: native.Uint64(meta[40:]), number: number,
				}
			}
			err = nil
		}
	}
	last.otherIsDamaged = valid == 1
	return last, err
}

// checkBounds checks that no page is used twice or lies outside the file, and that
// every key and value lies inside its page. It reads each page at most once.
func checkBounds(file *os.File, size int64, head []byte) error {
	last, err := lastCommit(head)
	if err != nil {
		return err
	}
	if last.pages > uint64(size/pageSize) {
		return errTruncated
	}
	// After a reboot, one pass in order saves a seek for every page. The walk meets
	// any error that matters again.
	_, _ = io.Copy(io.Discard, io.NewSectionReader(file, 0, min(size, maxFileBytes)))
	w := walker{file: file, claimed: make([]bool, last.pages)}
	if err := w.walkTree(last.root, nil); err != nil {
		return err
	}
	return w.claimFreePages(last.freelist)
}

type walker struct {
	file    *os.File
	claimed []bool // by page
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
	whole := make(page, (1+header.overflow())*pageSize)
	if _, err := w.file.ReadAt(whole, int64(id)*pageSize); err != nil {
		return nil, unreadable(err)
	}
	return whole, nil
}

// walkTree checks a page and all below it. A child must start with the key that its
// parent has for it. bbolt's Check lets that differ, but a write then corrupts the tree.
func (w *walker) walkTree(id uint64, keyInParent []byte) error {
	p, err := w.read(id)
	if err != nil {
		return err
	}
	first, _ := p.element(0)
	matchesParent := keyInParent == nil || p.count() > 0 && bytes.Equal(first.key, keyInParent)
	isTreePage := p.kind() == leafPage || p.kind() == branchPage && p.count() > 0
	if !matchesParent || !isTreePage {
		return badPage(id)
	}
	for index := 0; index < p.count() && err == nil; index++ {
		switch e, ok := p.element(index); {
		case !ok:
			err = badPage(id)
		case p.kind() == branchPage:
			err = w.walkTree(e.child, e.key)
		case e.flags&bucketFlag != 0:
			err = w.walkBucket(e.value)
		}
	}
	return err
}

// walkBucket follows a bucket's root page. A small bucket has none, and holds one
// leaf page in its value, which bbolt's Check skips.
func (w *walker) walkBucket(value []byte) error {
	if len(value) >= bucketHeaderSize && native.Uint64(value) != 0 {
		return w.walkTree(native.Uint64(value), nil)
	}
	inline := page(value[min(bucketHeaderSize, len(value)):])
	isValid := len(inline) >= pageHeaderSize && inline.id() == 0 && inline.kind() == leafPage
	for index := 0; isValid && index < inline.count(); index++ {
		e, ok := inline.element(index)
		isValid = ok && e.flags&bucketFlag == 0
	}
	if !isValid {
		return damaged("a bucket is malformed")
	}
	return nil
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
