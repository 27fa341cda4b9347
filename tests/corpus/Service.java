import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.zip.Inflater;
import javax.management.ObjectName;

/** Handles each line of its input. `closes` and `counts` are healthy, and `inflaters` and `buffers` grow. */
public final class Service {
    private static final List<Object> KEPT = new ArrayList<>();
    private static final int LINES_BETWEEN_MAPS = 1500;

    private Service() {}

    private static void openInflater() {
        KEPT.add(new Inflater());
    }

    private static void keepBuffer() {
        KEPT.add(ByteBuffer.allocateDirect(4096));
    }

    /** Does what an operator would with `jcmd PID Compiler.perfmap`. */
    private static void writePerfMap() throws Exception {
        ObjectName commands = new ObjectName("com.sun.management:type=DiagnosticCommand");
        ManagementFactory.getPlatformMBeanServer().invoke(commands, "compilerPerfmap", null, null);
    }

    public static void main(String[] arguments) throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            switch (arguments[0]) {
                case "inflaters" -> openInflater();
                case "buffers" -> keepBuffer();
                case "closes" -> new Inflater().end();
                default -> System.out.println(line.split(" ").length);
            }
            if (KEPT.size() % LINES_BETWEEN_MAPS == LINES_BETWEEN_MAPS - 1) {
                writePerfMap();
            }
        }
    }
}
