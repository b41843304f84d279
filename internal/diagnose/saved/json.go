package saved

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

var errNotJSON = errors.New("it is not valid JSON")

// parseJSON reads any number of JSON values.
func (c *Contents) parseJSON(text []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	for {
		var value json.RawMessage
		err := decoder.Decode(&value)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case errors.Is(err, io.ErrUnexpectedEOF):
			return errCutShort
		case err != nil:
			return explainSyntax(text)
		}
		if err := c.add(jsonDocument(value), typeMeta{}, 0); err != nil {
			return err
		}
	}
}

// explainSyntax finds the first mistake in text. A Decoder's own offsets leave
// out the values before it.
func explainSyntax(text []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	for decoder.Decode(new(json.RawMessage)) == nil {
		continue
	}
	start := decoder.InputOffset()
	err := json.Unmarshal(text[start:], new(json.RawMessage))
	syntax, ok := errors.AsType[*json.SyntaxError](err)
	if !ok {
		return errNotJSON
	}
	before := text[:start+syntax.Offset]
	if len(before) >= len(bytes.TrimRight(text, "\r\n")) && bytes.HasSuffix(before, []byte("\n")) {
		return errCutShort
	}
	return fmt.Errorf("%w: line %d: %w", errNotJSON, 1+bytes.Count(before, []byte("\n")), syntax)
}

type jsonDocument []byte

func (d jsonDocument) decode(into any) error { return json.Unmarshal(d, into) }

func (d jsonDocument) open() (envelope, error) {
	var fields struct {
		typeMeta
		Items  []json.RawMessage `json:"items"`
		Object json.RawMessage   `json:"object"`
	}
	var err error
	switch d[0] {
	case '[':
		err = json.Unmarshal(d, &fields.Items)
	case '{':
		err = json.Unmarshal(d, &fields)
	case 'n':
		return envelope{isList: true}, nil
	default:
		return envelope{}, notObjects("other JSON")
	}
	if err != nil && fields.Kind == "" {
		return envelope{}, notObjects("other JSON")
	}
	if fields.Kind == "" && fields.Object != nil { // from --output-watch-events
		fields.Items = append(fields.Items, fields.Object)
	}
	opened := envelope{typeMeta: fields.typeMeta, isList: fields.Items != nil}
	for _, item := range fields.Items {
		opened.items = append(opened.items, jsonDocument(item))
	}
	return opened, nil
}
