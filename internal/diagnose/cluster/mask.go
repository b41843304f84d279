package cluster

import (
	"reflect"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
)

// A mask cuts fields out of a protobuf message, which costs far less than decoding them.
// It has nil for a field that goes, and another mask for one that loses some of its own.
type mask map[protowire.Number]mask

// maskOf takes paths as JSON spells them: "spec.containers.env".
func maskOf[Item any](paths ...string) mask {
	m := mask{}
	for _, path := range paths {
		m.add(reflect.TypeFor[Item](), path)
	}
	return m
}

func (m mask) add(message reflect.Type, path string) {
	if message.Kind() == reflect.Slice {
		message = message.Elem()
	}
	name, rest, isNested := strings.Cut(path, ".")
	for field := range message.Fields() {
		if jsonName, _, _ := strings.Cut(field.Tag.Get("json"), ","); jsonName != name {
			continue
		}
		digits, _ := strconv.Atoi(strings.Split(field.Tag.Get("protobuf"), ",")[1]) // as in "bytes,7,rep,name=env"
		number := protowire.Number(digits)
		if !isNested {
			m[number] = nil
			return
		}
		if m[number] == nil {
			m[number] = mask{}
		}
		m[number].add(field.Type, rest)
		return
	}
	panic(message.String() + " has no field " + name)
}

// appendKept appends what is left of a message. It leaves what is malformed for the decoder to refuse.
func (m mask) appendKept(kept, message []byte) []byte {
	for len(message) > 0 {
		number, kind, length := protowire.ConsumeField(message)
		if length < 0 {
			return append(kept, message...)
		}
		field := message[:length]
		message = message[length:]
		switch inner, isMasked := m[number]; {
		case !isMasked || kind != protowire.BytesType:
			kept = append(kept, field...)
		case inner != nil:
			_, _, tagLength := protowire.ConsumeTag(field)
			value, _ := protowire.ConsumeBytes(field[tagLength:])
			kept = append(kept, field[:tagLength]...)
			start := len(kept)
			kept = inner.appendKept(kept, value)
			kept = slices.Insert(kept, start, protowire.AppendVarint(nil, uint64(len(kept)-start))...)
		}
	}
	return kept
}
