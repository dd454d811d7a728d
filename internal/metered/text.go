package metered

import (
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/distattr/distattrd/internal/budget"
)

// LongText is the size past which a text is surely no real name. An error may
// quote it, at four bytes for one, and is copied each time that it is wrapped or
// encoded. So each further byte costs longTextBytes.
const LongText = 64 << 10

const longTextBytes = 64

// LongTexts charges for the long texts anywhere in a message. Plan files pay as they are parsed.
func LongTexts(work *budget.Meter, msg protoreflect.Message) {
	msg.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case strings.HasPrefix(string(field.Name()), "plan_file"):
		case field.IsMap():
			value.Map().Range(func(key protoreflect.MapKey, item protoreflect.Value) bool {
				longText(work, field.MapKey(), key.Value())
				longText(work, field.MapValue(), item)
				return true
			})
		case field.IsList():
			for i := range value.List().Len() {
				longText(work, field, value.List().Get(i))
			}
		default:
			longText(work, field, value)
		}
		return true
	})
}

func longText(work *budget.Meter, field protoreflect.FieldDescriptor, value protoreflect.Value) {
	work.Spend(budget.Request, 100)
	if field.Message() != nil {
		LongTexts(work, value.Message())
	} else if field.Kind() == protoreflect.StringKind {
		Text(work, value.String())
	}
}

// Text charges for a text if it is long.
func Text(work *budget.Meter, text string) {
	if len(text) > LongText {
		work.Hold(budget.Request, longTextBytes*(len(text)-LongText))
	}
}
