package solver

// A tableau holds the linear program "maximise c·x where Ax <= b and x >= 0", with b >= 0.
// Each row is a row of A and then its b. The last row is -c and then the value reached.
type tableau [][]float64

// maximize returns x and the constraints' multipliers, and the entries that it
// visited. It changes the tableau. The program must be bounded. Rounding may
// leave the answer short of the best, so nothing may rest on its being exact.
func (t tableau) maximize() (x, multipliers []float64, steps int) {
	constraints, variables := len(t)-1, len(t[0])-1
	// Variable j has the label j, and the slack of constraint i the label variables+i.
	labels := make([]int, variables+constraints)
	for i := range labels {
		labels[i] = i
	}
	columns, rows := labels[:variables], labels[variables:]
	for range 8 * len(labels) {
		row, column := t.choosePivot()
		if row == gone {
			break
		}
		t.pivot(row, column)
		rows[row], columns[column] = columns[column], rows[row]
		steps += len(t) * (variables + rowSteps)
	}
	x = make([]float64, variables)
	for i, label := range rows {
		if label < variables {
			x[label] = max(t[i][variables], 0)
		}
	}
	multipliers = make([]float64, constraints)
	for j, label := range columns {
		if label >= variables {
			multipliers[label-variables] = max(t[constraints][j], 0)
		}
	}
	return x, multipliers, steps
}

// choosePivot gives the row gone if no pivot raises the value.
func (t tableau) choosePivot() (row, column int) {
	const tiny = 1e-11
	last := len(t[0]) - 1
	objective := t[len(t)-1]
	for j, gain := range objective[:last] {
		if gain < objective[column] {
			column = j
		}
	}
	row = gone
	if objective[column] > -tiny {
		return row, column
	}
	for i, r := range t[:len(t)-1] {
		if r[column] > tiny && (row == gone || r[last]/r[column] < t[row][last]/t[row][column]) {
			row = i
		}
	}
	return row, column
}

func (t tableau) pivot(row, column int) {
	lead := t[row]
	scale := 1 / lead[column]
	lead[column] = 1
	for j := range lead {
		lead[j] *= scale
	}
	for i, r := range t {
		factor := r[column]
		if i == row || factor == 0 {
			continue
		}
		r[column] = 0
		for j, entry := range lead {
			r[j] -= times(factor, entry)
		}
	}
}

// times is a product that the compiler may not fuse with a sum, so that every processor rounds alike.
func times(a, b float64) float64 {
	return float64(a * b)
}
