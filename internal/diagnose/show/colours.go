package show

import "regexp"

var colour = regexp.MustCompile(`\x1b\[[0-9;]*[A-Za-z]`)

// WithoutColours removes the sequences with which a program colours a terminal, or moves its cursor.
func WithoutColours(text string) string { return colour.ReplaceAllString(text, "") }
