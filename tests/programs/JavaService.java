import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.zip.Inflater;

/** `MODE SECONDS` keeps a direct buffer, an open Inflater or an array every few milliseconds. */
public final class JavaService {
    private static final List<Object> SEEN = new ArrayList<>();

    private JavaService() {}

    private static void keepBuffer() {
        SEEN.add(ByteBuffer.allocateDirect(4096));
    }

    private static void openInflater() {
        SEEN.add(new Inflater());
    }

    private static void keepArray() {
        SEEN.add(new byte[16384]);
    }

    public static void main(String[] arguments) throws InterruptedException {
        long end = System.nanoTime() + Long.parseLong(arguments[1]) * 1_000_000_000L;
        System.out.println("ready");
        while (System.nanoTime() < end) {
            for (int request = 0; request < 5; request++) {
                switch (arguments[0]) {
                    case "buffers" -> keepBuffer();
                    case "inflaters" -> openInflater();
                    default -> keepArray();
                }
            }
            Thread.sleep(4);
        }
    }
}
