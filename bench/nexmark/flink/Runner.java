import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableDescriptor;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;

/**
 * Streams one query into a blackhole on an in-process Flink, once for each file of table
 * definitions, and prints each job's own run time in milliseconds. A job that is past the
 * limit ends the process, and its time is printed as `unfinished`.
 *
 * <p>Arguments: STATE_BACKEND CHECKPOINT_FOLDER LIMIT_SECONDS QUERY_FILE TABLES_FILE...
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

        long limit = Long.parseLong(arguments[2]);
        String query = Files.readString(Path.of(arguments[3]));
        int status = 0;
        try {
            for (int index = 4; index < arguments.length; index++) {
                String tables = Files.readString(Path.of(arguments[index]));
                System.out.println(run(settings, tables, query, limit));
            }
        } catch (TimeoutException late) {
            System.out.println("unfinished");
        } catch (Exception failure) {
            failure.printStackTrace();
            status = 1;
        }
        // Flink leaves threads behind that would keep the process alive.
        Runtime.getRuntime().halt(status);
    }

    private static long run(Configuration settings, String tables, String query, long limit)
            throws Exception {
        TableEnvironment flink = TableEnvironment.create(settings);
        for (String definition : tables.strip().split(";")) {
            flink.executeSql(definition);
        }
        TableDescriptor blackhole = TableDescriptor.forConnector("blackhole").build();
        TableResult job = flink.sqlQuery(query).executeInsert(blackhole);
        var result = job.getJobClient().orElseThrow().getJobExecutionResult();
        return result.get(limit, TimeUnit.SECONDS).getNetRuntime();
    }
}
