package probe

import (
	"strings"
	"testing"
)

func TestAContainerFindsItselfAndNoOther(t *testing.T) {
	const (
		own       = "/var/lib/kubelet/pods/" + ownUID
		other     = "/var/lib/kubelet/pods/" + otherUID
		log       = "/containers/server/5e1f09ac"
		otherLog  = "/containers/other/00c0ffee"
		usual     = "/dev/termination-log"
		staticUID = "8a5f0c3e9b7d41e2a6c4f8b0d2e19357"
	)
	hosts := mount(own+"/etc-hosts", "/etc/hosts")
	at := func(point string) identity { return identity{ownUID, "server", "5e1f09ac", point} }

	for name, test := range map[string]struct {
		mounts []string
		want   identity
	}{
		"the usual mounts":                 {[]string{mount("/", "/"), hosts, mount(own+log, usual)}, at(usual)},
		"a custom terminationMessagePath":  {[]string{hosts, mount(own+log, "/tmp/why")}, at("/tmp/why")},
		"escapes":                          {[]string{mount(`/my\040disk`+own+log, `/last\040words\134`)}, at(`/last words\`)},
		"another kubelet root":             {[]string{mount("/var/lib/k0s/kubelet/pods/"+ownUID+log, usual)}, at(usual)},
		"a filesystem for the kubelet":     {[]string{mount("/pods/"+ownUID+log, usual)}, at(usual)},
		"a filesystem for its pods":        {[]string{mount("/"+ownUID+log, usual)}, at(usual)},
		"a kubelet inside another pod":     {[]string{mount(other+"/volumes/kubernetes.io~empty-dir/k/pods/"+ownUID+log, usual)}, at(usual)},
		"a log that was deleted":           {[]string{mount(own+log+"//deleted", usual)}, at(usual)},
		"a static pod":                     {[]string{mount("/pods/"+staticUID+log, usual)}, identity{staticUID, "server", "5e1f09ac", usual}},
		"another pod's directories":        {[]string{mount(other, "/a"), mount(other+"/containers/x", "/b"), mount(other+"/etc-hosts", "/c"), mount(own+log, "/why")}, at("/why")},
		"another pod's log":                {[]string{mount(other+otherLog, "/a"), hosts, mount(own+log, "/why")}, at("/why")},
		"only another pod's log":           {[]string{hosts, mount(other+otherLog, "/a")}, identity{podUID: ownUID}},
		"a sibling's log":                  {[]string{hosts, mount(own+log, usual), mount(own+otherLog, "/a")}, at(usual)},
		"a sibling's log and a custom one": {[]string{hosts, mount(own+log, "/why"), mount(own+otherLog, "/a")}, identity{podUID: ownUID}},
		"a subPath that looks like a log": {
			[]string{hosts, mount(own+"/volumes/kubernetes.io~empty-dir/d/pods/"+otherUID+otherLog, "/a"), mount(own+log, "/why")}, at("/why"),
		},
		"a subPath that is named containers": {[]string{mount(own+"/volumes/kubernetes.io~empty-dir/d"+otherLog, "/a")}, identity{}},
		"no kubelet":                         {[]string{mount("/var/lib/docker/containers/3f1c/hosts", "/etc/hosts"), "\n", "short line\n"}, identity{}},
	} {
		if got := findIdentity(strings.Join(test.mounts, "")); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}
