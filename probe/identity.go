package probe

import (
	"path"
	"slices"
	"strings"
)

// An identity is what a container's mounts say about it. The kubelet mounts two
// files from the pod's directory into every container:
//
//	…/pods/<uid>/etc-hosts                         at /etc/hosts
//	…/pods/<uid>/containers/<name>/<8 hex digits>  at terminationMessagePath
//
// What cannot be told for certain is left empty.
type identity struct {
	podUID         string
	container      string
	run            string // the hex digits, which are new at each start
	terminationLog string // its path in the container
}

// findIdentity reads the text of /proc/self/mountinfo.
func findIdentity(mountinfo string) identity {
	var hostsUID string
	var logs []identity
	for line := range strings.Lines(mountinfo) {
		fields := strings.SplitN(line, " ", 6)
		if len(fields) < 6 {
			continue
		}
		root := mountEscapes.Replace(strings.TrimSuffix(fields[3], "//deleted"))
		point := mountEscapes.Replace(fields[4])
		if point == "/etc/hosts" && path.Base(root) == "etc-hosts" {
			hostsUID = podUID(path.Dir(root))
		} else if log, ok := asTerminationLog(root, point); ok {
			logs = append(logs, log)
		}
	}
	return chooseIdentity(logs, hostsUID)
}

// chooseIdentity picks the container's own termination log from among those
// that its volumes may have brought in.
func chooseIdentity(logs []identity, hostsUID string) identity {
	if hostsUID != "" {
		logs = slices.DeleteFunc(logs, func(log identity) bool { return log.podUID != hostsUID })
	}
	// Of several mounts at one point, the last hides the others.
	for _, log := range slices.Backward(logs) {
		if log.terminationLog == "/dev/termination-log" {
			return log
		}
	}
	if len(logs) == 1 {
		return logs[0]
	}
	return identity{podUID: hostsUID}
}

func asTerminationLog(root, point string) (identity, bool) {
	containerDir, run := path.Dir(root), path.Base(root)
	containersDir := path.Dir(containerDir)
	if len(run) != 8 || !isHex(run) || path.Base(containersDir) != "containers" {
		return identity{}, false
	}
	uid := podUID(path.Dir(containersDir))
	return identity{podUID: uid, container: path.Base(containerDir), run: run, terminationLog: point}, uid != ""
}

// podUID returns the UID of the pod whose directory dir is, if it is one. A
// mount's root starts at the top of its own filesystem, which can be anywhere
// down to "pods" itself, so only the end of dir says anything.
func podUID(dir string) string {
	name := path.Base(dir)
	digits := strings.ReplaceAll(name, "-", "")
	if path.Base(path.Dir(dir)) == "pods" || len(digits) == 32 && isHex(digits) {
		return name
	}
	return ""
}

func isHex(text string) bool { return strings.Trim(text, "0123456789abcdef") == "" }

// mountEscapes undoes the four escapes that the kernel writes in a mount's paths.
var mountEscapes = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)
