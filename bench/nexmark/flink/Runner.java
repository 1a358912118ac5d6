import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableDescriptor;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;

/**
 * Streams one query into a blackhole on an in-process Flink, once for each file of table
 * definitions, and prints each job's own run time in milliseconds.
 *
 * <p>Arguments: STATE_BACKEND CHECKPOINT_FOLDER QUERY_FILE TABLES_FILE...
 */
public class Runner {
    /** What Flink's own Nexmark suite turns on. */
    private static final Map<String, String> TUNING =
            Map.of(
                    "pipeline.object-reuse", "true",
                    "table.exec.mini-batch.enabled", "true",
                    "table.exec.mini-batch.allow-latency", "1s",
                    "table.exec.mini-batch.size", "50000",
                    "table.optimizer.distinct-agg.split.enabled", "true",
                    "taskmanager.memory.managed.size", "4g",
                    "taskmanager.memory.network.min", "256m",
                    "taskmanager.memory.network.max", "256m");

    public static void main(String[] arguments) throws Exception {
        Configuration settings = Configuration.fromMap(TUNING);
        int cores = Runtime.getRuntime().availableProcessors();
        settings.setString("parallelism.default", Integer.toString(cores));
        settings.setString("execution.runtime-mode", "streaming");
        settings.setString("state.backend.type", arguments[0]);
        settings.setString("execution.checkpointing.dir", Path.of(arguments[1]).toUri().toString());
        settings.setString("execution.checkpointing.interval", "1s");
        settings.setString("execution.checkpointing.incremental", "true");
        settings.setString("restart-strategy.type", "none");
        for (String key : "rest.bind-address jobmanager.bind-host taskmanager.bind-host".split(" ")) {
            settings.setString(key, "127.0.0.1");
        }

        String query = Files.readString(Path.of(arguments[2]));
        for (int index = 3; index < arguments.length; index++) {
            System.out.println(run(settings, Files.readString(Path.of(arguments[index])), query));
        }
        // Flink leaves threads behind that would keep the process alive.
        System.exit(0);
    }

    private static long run(Configuration settings, String tables, String query) throws Exception {
        TableEnvironment flink = TableEnvironment.create(settings);
        for (String definition : tables.strip().split(";")) {
            flink.executeSql(definition);
        }
        TableDescriptor blackhole = TableDescriptor.forConnector("blackhole").build();
        TableResult job = flink.sqlQuery(query).executeInsert(blackhole);
        return job.getJobClient().orElseThrow().getJobExecutionResult().get().getNetRuntime();
    }
}
