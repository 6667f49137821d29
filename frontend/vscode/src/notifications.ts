/**
 * A program's words, for a notification or a tree. Those show the backticks around code as they
 * are, and a notification would make a link of "[text](command:...)".
 */
export function plain(text: string): string {
  return text.replaceAll("`", "").replaceAll("](", "] (");
}
