package cluster

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"

	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// client-go holds a whole page twice before it decodes any of it. This file takes each item
// as it arrives. The format is at https://kubernetes.io/docs/reference/using-api/api-concepts/#protobuf-encoding.

const protobufMagic = "k8s\x00"

// The numbers of fields: one of the envelope, runtime.Unknown, and the two that every list has.
const (
	envelopeRaw             = 2
	listMetadata, listItems = 1, 2
)

func decodeProtobufPage[Item any](body *bufio.Reader, decode decoder[Item], visit func(*Item) error) (page metav1.ListMeta, err error) {
	var wire bytes.Buffer
	isList := false
	ofList := func(number protowire.Number, field io.Reader) error {
		wire.Reset()
		if _, err := wire.ReadFrom(field); err != nil {
			return err
		}
		switch number {
		case listMetadata:
			isList = true
			return page.Unmarshal(wire.Bytes())
		case listItems:
			item, err := decode(wire.Bytes())
			if err != nil {
				return err
			}
			return visit(item)
		default:
			return nil
		}
	}
	if _, err := body.Discard(len(protobufMagic)); err != nil {
		return page, err
	}
	err = eachField(body, func(number protowire.Number, field io.Reader) error {
		if number != envelopeRaw {
			return nil
		}
		return eachField(bufio.NewReader(field), ofList)
	})
	if err == nil && !isList {
		err = errNoAPIServer
	}
	return page, err
}

// eachField walks a message whose fields are all strings or messages, and so start with their length.
func eachField(r *bufio.Reader, visit func(number protowire.Number, field io.Reader) error) error {
	for {
		tag, err := binary.ReadUvarint(r)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		number, kind := protowire.DecodeTag(tag)
		if kind != protowire.BytesType {
			return errNoAPIServer
		}
		length, err := binary.ReadUvarint(r)
		if err != nil {
			return err
		}
		field := &io.LimitedReader{R: r, N: int64(length)}
		if err := visit(number, field); err != nil {
			return err
		}
		if _, err := io.Copy(io.Discard, field); err != nil {
			return err
		}
		if field.N != 0 { // a list that is cut short must not pass for a whole one
			return io.ErrUnexpectedEOF
		}
	}
}
