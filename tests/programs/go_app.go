// A Go program whose goroutine stacks grow and move, which a return probe would break.
package main

import "fmt"

func grow(depth int) []byte {
	if depth == 0 {
		return make([]byte, 1<<20)
	}
	return append(grow(depth-1), 1)
}

func main() {
	fmt.Println(len(grow(10000)))
}
