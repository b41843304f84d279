package cluster

import (
	"bytes"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/gpuwitness/gpuwitness/test/fakecluster"
)

func decodePods(body []byte) (list corev1.PodList, err error) {
	list.ListMeta, err = decodePage(bytes.NewReader(body), podDecoder(Pods), func(pod *corev1.Pod) error {
		list.Items = append(list.Items, *pod)
		return nil
	})
	return list, err
}

func TestAPageIsReadWholeOrIsAnError(t *testing.T) {
	want := corev1.PodList{ListMeta: metav1.ListMeta{Continue: "next"}, Items: []corev1.Pod{*fakecluster.AgentPod("a"), {}, *fakecluster.AgentPod("b")}}
	for _, mediaType := range []string{runtime.ContentTypeProtobuf, runtime.ContentTypeJSON} {
		info, _ := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), mediaType)
		body, err := runtime.Encode(scheme.Codecs.WithoutConversion().EncoderForVersion(info.Serializer, corev1.SchemeGroupVersion), want.DeepCopy())
		if err != nil {
			t.Fatal(err)
		}
		for length := range len(body) + 1 {
			got, err := decodePods(body[:length])
			if err != nil && length == len(body) {
				t.Errorf("%s: %v", mediaType, err)
			}
			if diff := cmp.Diff(want, got); err == nil && diff != "" {
				t.Fatalf("%s: %d of %d bytes pass for the page:\n%s", mediaType, length, len(body), diff)
			}
		}
	}
}

func TestWhatIsNoListIsNotTakenForAnEmptyOne(t *testing.T) {
	for _, body := range []string{"", "{}", "null", "<html>", `{"kind": "Status"}`, protobufMagic + "\x08\x01", protobufMagic + "\x12" + strings.Repeat("\xff", 9) + "\x01"} {
		if _, err := decodePods([]byte(body)); err == nil {
			t.Errorf("%q passes for a list", body)
		}
	}
}
