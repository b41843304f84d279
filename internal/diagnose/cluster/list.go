package cluster

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
)

const pageSize = 1000

// What a list may be asked for as. Only Kubernetes's own kinds have protobuf, and some gateways pass on only JSON.
const (
	asJSON     = runtime.ContentTypeJSON
	asProtobuf = runtime.ContentTypeProtobuf + "," + asJSON
	asMetadata = asJSON + ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1," + asJSON
)

var errNoAPIServer = errors.New("it does not answer as an API server: check your kubeconfig and proxy")

// list gives visit each item that a query finds, page by page, until visit fails.
func list[Item any](ctx context.Context, c *Client, q Query, accept string, visit func(*Item) error) error {
	options := metav1.ListOptions{FieldSelector: q.fields, LabelSelector: q.labels, Limit: pageSize}
	decode := trimmingDecoder[Item](q)
	for {
		body, err := c.get(q.resource, q.namespace).VersionedParams(&options, scheme.ParameterCodec).SetHeader("Accept", accept).Stream(ctx)
		if err != nil {
			return err
		}
		page, err := decodePage(body, decode, visit)
		body.Close()
		if options.Continue = page.Continue; err != nil || options.Continue == "" {
			return err
		}
	}
}

func decodePage[Item any](body io.Reader, decode decoder[Item], visit func(*Item) error) (metav1.ListMeta, error) {
	buffered := bufio.NewReaderSize(body, 64<<10)
	start, err := buffered.Peek(len(protobufMagic))
	if err != nil && !errors.Is(err, io.EOF) {
		return metav1.ListMeta{}, err
	}
	if string(start) == protobufMagic {
		return decodeProtobufPage(buffered, decode, visit)
	}
	return decodeJSONPage(buffered, visit)
}

func decodeJSONPage[Item any](body io.Reader, visit func(*Item) error) (metav1.ListMeta, error) {
	var page struct {
		Kind     string          `json:"kind"`
		Metadata metav1.ListMeta `json:"metadata"`
		Items    []Item          `json:"items"`
	}
	text, err := io.ReadAll(body)
	if err != nil {
		return page.Metadata, err
	}
	if json.Unmarshal(text, &page) != nil || page.Items == nil && !strings.HasSuffix(page.Kind, "List") {
		return page.Metadata, errNoAPIServer
	}
	for i := range page.Items {
		if err := visit(&page.Items[i]); err != nil {
			return page.Metadata, err
		}
	}
	return page.Metadata, nil
}
