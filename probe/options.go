package probe

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuwitness/gpuwitness/internal/model"
)

var verbs = []string{"live", "ready", "check", "install", "version", "help"}

// options is a command line, as far as it could be understood.
type options struct {
	verb string
	dir  string // of install

	agent   string
	port    string
	who     model.ContainerRef
	age     model.Optional[time.Duration]
	failOn  model.FailOn
	timeout time.Duration
	devices bool

	also        []*url.URL
	command     []string
	alsoTimeout time.Duration

	mistakes []error
}

// parseOptions carries on past a mistake, so that a typo in one flag does not
// switch off the application's own checks.
func parseOptions(args []string) options {
	if len(args) == 0 {
		return options{verb: "help"}
	}
	opts := options{port: defaultPort, timeout: 2 * time.Second, alsoTimeout: 30 * time.Second}
	if i := slices.Index(args, "--"); i >= 0 {
		args, opts.command = args[:i], args[i+1:]
	}
	flags := opts.flagSet()
	showVersion := flags.Bool("version", false, "")
	var words []string
	for len(args) > 0 {
		err := flags.Parse(args)
		rest := flags.Args()
		switch {
		case errors.Is(err, flag.ErrHelp):
			return options{verb: "help"}
		case err != nil:
			opts.mistakes = append(opts.mistakes, explainFlagError(err))
			if len(rest) == len(args) {
				rest = rest[1:] // flag does not step over bad syntax
			}
		case len(rest) > 0:
			words, rest = append(words, rest[0]), rest[1:]
		}
		args = rest
	}
	if *showVersion && len(words) == 0 {
		return options{verb: "version"}
	}
	if err := opts.takeWords(words); err != nil {
		opts.mistakes = append(opts.mistakes, err)
	}
	if (opts.who.Namespace == "") != (opts.who.Pod == "") {
		opts.mistakes = append(opts.mistakes, errors.New("--namespace and --pod go together; give both or neither"))
	}
	return opts
}

// flagSet declares the flags. usage describes them.
func (o *options) flagSet() *flag.FlagSet {
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&o.agent, "agent", "", "")
	flags.StringVar(&o.who.Namespace, "namespace", "", "")
	flags.StringVar(&o.who.Pod, "pod", "", "")
	flags.StringVar(&o.who.Container, "container", "", "")
	flags.BoolVar(&o.devices, "devices", false, "")
	flags.Func("port", "", func(text string) error {
		if number, err := strconv.ParseUint(text, 10, 16); err != nil || number == 0 {
			return errors.New("want a number from 1 to 65535")
		}
		o.port = text
		return nil
	})
	flags.Func("timeout", "", setTimeout(&o.timeout))
	flags.Func("also-timeout", "", setTimeout(&o.alsoTimeout))
	flags.Func("fail-on", "", func(text string) (err error) {
		o.failOn, err = model.ParseFailOn(text)
		return err
	})
	flags.Func("age", "", func(text string) error {
		age, err := parseAge(text)
		o.age = model.Some(age)
		return err
	})
	flags.Func("also", "", func(text string) error {
		target, err := url.Parse(text)
		if err != nil || !isHTTP(target) || target.Hostname() == "" && target.Port() == "" {
			return errors.New("want a URL such as http://localhost:8000/health")
		}
		o.also = append(o.also, target)
		return nil
	})
	return flags
}

func setTimeout(timeout *time.Duration) func(string) error {
	return func(text string) error {
		value, err := time.ParseDuration(text)
		if err != nil || value <= 0 {
			return errors.New("want a positive duration such as 2s or 500ms")
		}
		*timeout = value
		return nil
	}
}

func isHTTP(u *url.URL) bool {
	return u.Scheme == "http" || u.Scheme == "https"
}

// explainFlagError spells flags as the manual does, with two dashes.
func explainFlagError(err error) error {
	text := strings.NewReplacer(
		"flag provided but not defined: -", "unknown flag --",
		"needs an argument: -", "needs a value: --",
		"for flag -", "for --",
	).Replace(err.Error())
	return fmt.Errorf("%s; see gpuwitness-probe help", text)
}

// takeWords reads the arguments that are not flags.
func (o *options) takeWords(words []string) error {
	if len(words) == 0 {
		return fmt.Errorf("no command; use one of %s", strings.Join(verbs, ", "))
	}
	if !slices.Contains(verbs, words[0]) {
		return fmt.Errorf("%q is not a command; use one of %s", words[0], strings.Join(verbs, ", "))
	}
	o.verb, words = words[0], words[1:]
	switch {
	case o.verb == "install":
		words = append(words, o.command...)
		if len(words) != 1 || words[0] == "" {
			return errors.New("install takes one directory, as in: gpuwitness-probe install /gpuwitness")
		}
		o.dir = words[0]
	case len(words) > 0:
		return fmt.Errorf("unexpected argument %q; put -- before the application's own command", words[0])
	}
	return nil
}
