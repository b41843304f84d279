package plain

import "strings"

var markup = strings.NewReplacer(
	`\`, `\\`, "`", "\\`", "*", `\*`, "_", `\_`, "[", `\[`, "]", `\]`, "|", `\|`, "~", `\~`, "<", "&lt;", "&", "&amp;")

// Markdown returns text as one line that is not read as Markdown or HTML.
func Markdown(text string) string { return markup.Replace(Line(text)) }

// CodeBlock returns lines as Markdown, within a fence that none of them can close.
func CodeBlock(lines []string) string {
	var body strings.Builder
	for _, line := range lines {
		body.WriteString(Line(line) + "\n")
	}
	fence := "```"
	for strings.Contains(body.String(), fence) {
		fence += "`"
	}
	return fence + "text\n" + body.String() + fence
}
