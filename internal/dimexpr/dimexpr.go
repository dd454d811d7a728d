// Package dimexpr evaluates symbolic sizes as exporters write them: "batch",
// "batch*seq", "((seq + 1)//2)", "Max(1, seq - 1)".
package dimexpr

import (
	"go/ast"
	"go/parser"
	"go/token"
	"math/big"
	"strings"
)

// Eval returns the value of a name or expression. It reports false if a name
// has no value, or the result is not a whole number in 0..2^62.
func Eval(expr string, values map[string]int64) (int64, bool) {
	if n, ok := values[expr]; ok {
		return n, true
	}
	v := eval(parse(expr), values)
	if v == nil || !v.IsInt() || v.Sign() < 0 || v.Num().BitLen() > 62 {
		return 0, false
	}
	return v.Num().Int64(), true
}

// Names returns the names that expr needs. Text that is no expression is one name.
func Names(expr string) []string {
	tree := parse(expr)
	if tree == nil {
		return []string{expr}
	}
	var names []string
	var visit func(ast.Node) bool
	visit = func(n ast.Node) bool {
		switch n := n.(type) {
		case *ast.Ident:
			names = append(names, n.Name)
		case *ast.CallExpr:
			for _, arg := range n.Args {
				ast.Inspect(arg, visit)
			}
			return false
		}
		return true
	}
	ast.Inspect(tree, visit)
	return names
}

// parse borrows Go's grammar: floor division becomes <<, which binds alike,
// and a**b reads as a times the dereference of b.
func parse(expr string) ast.Expr {
	if len(expr) > 1024 {
		return nil
	}
	tree, err := parser.ParseExpr(strings.ReplaceAll(expr, "//", "<<"))
	if err != nil {
		return nil
	}
	return tree
}

func floor(v *big.Rat) *big.Rat { return new(big.Rat).SetInt(new(big.Int).Div(v.Num(), v.Denom())) }

func eval(node ast.Expr, values map[string]int64) *big.Rat {
	switch n := node.(type) {
	case *ast.Ident:
		if v, ok := values[n.Name]; ok {
			return big.NewRat(v, 1)
		}
	case *ast.BasicLit:
		if v, ok := new(big.Int).SetString(n.Value, 10); ok {
			return new(big.Rat).SetInt(v)
		}
	case *ast.ParenExpr:
		return eval(n.X, values)
	case *ast.UnaryExpr:
		if n.Op == token.SUB {
			return apply("-", new(big.Rat), eval(n.X, values))
		}
	case *ast.BinaryExpr:
		exponent, power := n.Y.(*ast.StarExpr)
		if !power {
			return apply(n.Op.String(), eval(n.X, values), eval(n.Y, values))
		}
		// The power binds to the last factor on its left.
		if left, ok := n.X.(*ast.BinaryExpr); ok {
			return apply(left.Op.String(), eval(left.X, values),
				apply("pow", eval(left.Y, values), eval(exponent.X, values)))
		}
		return apply("pow", eval(n.X, values), eval(exponent.X, values))
	case *ast.CallExpr:
		if name, ok := n.Fun.(*ast.Ident); ok && len(n.Args) > 0 {
			return call(strings.ToLower(name.Name), n.Args, values)
		}
	}
	return nil
}

func call(name string, args []ast.Expr, values map[string]int64) *big.Rat {
	v := eval(args[0], values)
	for _, arg := range args[1:] {
		v = apply(name, v, eval(arg, values))
	}
	switch {
	case v == nil || len(args) > 1:
		return v
	case name == "floor" || name == "floortoint" || name == "integer":
		return floor(v)
	case name == "ceiling" || name == "ceil" || name == "ceiltoint":
		return v.Neg(floor(v.Neg(v)))
	}
	return nil
}

func apply(op string, a, b *big.Rat) *big.Rat {
	if a == nil || b == nil || a.Num().BitLen()+a.Denom().BitLen() > 256 {
		return nil
	}
	switch op {
	case "+", "add":
		return a.Add(a, b)
	case "-":
		return a.Sub(a, b)
	case "*", "mul":
		return a.Mul(a, b)
	case "max", "min":
		if (a.Cmp(b) > 0) == (op == "max") {
			return a
		}
		return b
	case "pow":
		if !b.IsInt() || !a.IsInt() || b.Sign() < 0 || b.Num().BitLen() > 6 {
			return nil
		}
		return a.SetInt(new(big.Int).Exp(a.Num(), b.Num(), nil))
	}
	if b.Sign() == 0 {
		return nil
	}
	quotient := new(big.Rat).Quo(a, b)
	switch op {
	case "/", "inttruediv", "rational":
		return quotient
	case "<<", "floordiv":
		return floor(quotient)
	case "%", "mod", "pythonmod":
		return a.Sub(a, b.Mul(b, floor(quotient)))
	}
	return nil
}
