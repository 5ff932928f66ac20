import java.util.HexFormat;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Arguments: the brokers, a topic, and keys in hex. Sends one message for each key with Kafka's own producer. */
public class Place {
    public static void main(String[] arguments) {
        Map<String, Object> properties = Map.of("bootstrap.servers", arguments[0]);
        try (var producer = new KafkaProducer<>(properties, new ByteArraySerializer(), new ByteArraySerializer())) {
            for (int index = 2; index < arguments.length; index++) {
                producer.send(new ProducerRecord<>(arguments[1], HexFormat.of().parseHex(arguments[index]), new byte[0]));
            }
        }
    }
}
