// A Go program that gets buffers from C until its standard input is closed. It frees them only if
// its argument is "free".
package main

/*
#include <stdlib.h>
#include <string.h>

__attribute__((noinline)) void *encode_frame(size_t size) {
	void *volatile frame = malloc(size);
	memset(frame, 1, size);
	return frame;
}
*/
import "C"

import (
	"os"
	"time"
)

func sendFrame(frees bool) {
	frame := C.encode_frame(8000)
	if frees {
		C.free(frame)
	}
}

func main() {
	go func() {
		for range time.Tick(10 * time.Millisecond) {
			sendFrame(os.Args[1] == "free")
		}
	}()
	os.Stdin.Read(make([]byte, 1))
}
