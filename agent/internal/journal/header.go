package journal

import "hash/fnv"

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
