package rdma

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/gpuwitness/gpuwitness/internal/model"
	"github.com/gpuwitness/gpuwitness/internal/source/sysfs"
)

// mostFiles bounds the open files that are looked at in one process.
const mostFiles = 4096

// readVerbs keeps what it knew of a device that has vanished, which its users still have open.
func (s *Source) readVerbs() {
	if s.verbs == nil {
		s.verbs = map[string]string{}
	}
	class := filepath.Join(s.SysRoot, "class/infiniband_verbs")
	files, _ := sysfs.List(class)
	for _, file := range files {
		if name := sysfs.Text(class, file, "ibdev"); name != "" {
			s.verbs[file] = name
		}
	}
}

// findUsers returns one process of each container that has a device open.
func (s *Source) findUsers(now model.Uptime) model.NICUsers {
	users := model.NICUsers{At: now, ByName: map[string][]model.Process{}}
	if len(s.verbs) == 0 {
		return users
	}
	s.isDenied = false
	entries, _ := sysfs.List(s.ProcRoot)
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry)
		if err != nil {
			continue
		}
		process := s.LookUp(pid)
		if process == nil || process.PodUID == "" {
			continue
		}
		sharesContainer := func(other model.Process) bool {
			return other.PodUID == process.PodUID && other.ContainerID == process.ContainerID
		}
		for _, name := range s.openedBy(filepath.Join(s.ProcRoot, entry, "fd")) {
			if !slices.ContainsFunc(users.ByName[name], sharesContainer) {
				users.ByName[name] = append(users.ByName[name], *process)
			}
		}
	}
	return users
}

func (s *Source) openedBy(descriptors string) (names []string) {
	dir, err := os.Open(descriptors)
	if err != nil {
		s.isDenied = s.isDenied || errors.Is(err, fs.ErrPermission)
		return nil
	}
	defer dir.Close()
	files, _ := dir.Readdirnames(mostFiles)
	for _, file := range files {
		target, err := os.Readlink(filepath.Join(descriptors, file))
		if errors.Is(err, fs.ErrPermission) {
			s.isDenied = true
			break
		}
		verbs, isRDMA := strings.CutPrefix(strings.TrimSuffix(target, " (deleted)"), "/dev/infiniband/")
		if name := s.verbs[verbs]; isRDMA && name != "" {
			names = append(names, name)
		}
	}
	return names
}
