package ops

// Lenient returns b for an op that takes its operands in more forms than a builder can foresee.
// Where b finds that they contradict each other, the op has no rule, and the program is not refused.
func Lenient(b Builder) Builder {
	return func(c *Call) {
		defer func() {
			p := recover()
			if failed, ok := p.(failure); ok {
				c.NoRule(failed.Error())
			}
			if p != nil {
				panic(p)
			}
		}()
		b(c)
		for k, declared := range c.Declared {
			if declared != nil && c.Outputs[k] != nil {
				c.checkOutput(k, declared)
			}
		}
	}
}
